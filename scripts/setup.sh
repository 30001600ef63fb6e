# Shared by the scripts beside it: puts a compiler, a virtual environment and Leyden in place.
# shellcheck shell=bash
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-python3}

# need WHAT PACKAGE...: installs Debian packages, or says what is missing.
need() {
  local what=$1 sudo=
  shift
  [ "$(id -u)" = 0 ] || sudo=sudo
  command -v apt-get >/dev/null || { echo "Please install $what (on Debian: $*) and run this again." >&2; exit 1; }
  echo "Installing $what." >&2
  { $sudo apt-get update -qq && $sudo apt-get install -y -qq --no-install-recommends "$@"; } >&2
}

# current VENV PATH...: succeeds if VENV was installed from these files as they are now.
current() {
  venv=$1
  shift
  stamp=$(cd "$root" && find "$@" -type f ! -name '*.pyc' -exec cksum {} + | sort | cksum)
  [ -x "$venv/bin/leyden" ] && [ "$(cat "$venv/stamp" 2>/dev/null)" = "$root $stamp" ]
}

make_venv() {
  command -v "$python" >/dev/null || need "Python" python3
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    { echo "Leyden needs Python 3.11 or later; set PYTHON to one." >&2; exit 1; }
  command -v "${CXX:-c++}" >/dev/null || need "a C++ compiler" g++
  "$python" -c 'import ensurepip, os, sys, sysconfig
sys.exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' 2>/dev/null ||
    need "Python's venv module and headers" python3-venv python3-dev
  echo "Installing Leyden into $venv and compiling its kernels." >&2
  "$python" -m venv "$venv"
}

install() { "$venv/bin/python" -m pip install --quiet "$@" >&2 </dev/null; }

# programs PACKAGE:PROGRAM...: links into the environment those that are missing, from conda-forge, if micromamba is here.
programs() {
  local pair missing=()
  for pair; do command -v "${pair#*:}" >/dev/null || [ -e "$venv/bin/${pair#*:}" ] || missing+=("$pair"); done
  [ ${#missing[@]} -gt 0 ] && command -v micromamba >/dev/null || return 0
  for pair in "${missing[@]}"; do
    if micromamba create --quiet --yes --prefix "$venv/conda/${pair#*:}" -c conda-forge "${pair%:*}" >&2; then
      ln -sf "$venv/conda/${pair#*:}/bin/${pair#*:}" "$venv/bin/"
    fi
  done
}

user_environment() {
  local extras=extract
  if nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then extras+=,gpu; fi
  current "$root/.venv" pyproject.toml CMakeLists.txt csrc src && [ "$(cat "$venv/extras" 2>/dev/null)" = "$extras" ] && return
  make_venv
  [ "$extras" = extract ] || echo "There is a GPU, so torch and Triton come too: about 3 GB to download." >&2
  install "${root}[$extras]"
  echo "$extras" >"$venv/extras"
  programs temporalio-cli:temporal
  echo "$root $stamp" >"$venv/stamp"
}

# The JavaScript clients that the tests run. No install script of theirs is.
node_clients() {
  local wanted=$root/tests/server/clients/package.json folder=$venv/node npm
  npm=$(PATH=$PATH:$venv/conda/node/bin command -v npm) || return 0
  [ -d "$folder/node_modules" ] && cmp -s "$wanted" "$folder/package.json" && return
  mkdir -p "$folder" && cp "$wanted" "$folder/"
  PATH=$venv/bin:$PATH "$npm" install --prefix "$folder" --silent --ignore-scripts --no-package-lock --no-audit --no-fund >&2
}

test_tools() {
  local packages=()
  echo '#include <simde/x86/avx512.h>' | "${CXX:-c++}" -E -x c++ - >/dev/null 2>&1 || packages+=(libsimde-dev)
  if [ "$(uname -sm)" = "Linux x86_64" ] && ! { command -v aarch64-linux-gnu-g++ && command -v qemu-aarch64; } >/dev/null; then
    packages+=(g++-aarch64-linux-gnu qemu-user)
  fi
  if command -v apt-get >/dev/null && ! command -v clang++ >/dev/null; then packages+=(clang); fi
  if grep -qs '^ID=debian' /etc/os-release && ! command -v chromium >/dev/null; then packages+=(chromium); fi
  if command -v apt-get >/dev/null && ! command -v tesseract >/dev/null; then packages+=(tesseract-ocr); fi
  if command -v apt-get >/dev/null && ! command -v systemd-analyze >/dev/null; then packages+=(systemd); fi
  [ ${#packages[@]} = 0 ] || need "the tests' tools" "${packages[@]}"
  programs temporalio-cli:temporal docker-compose:docker-compose nodejs:node
  node_clients
}

dev_environment() {
  if current "$root/.venv-dev" pyproject.toml CMakeLists.txt csrc; then
    test_tools
  else
    make_venv
    test_tools & # beside pip, which keeps only one core busy
    install 'pip>=25.1'
    install --no-compile --no-warn-conflicts --group "$root/pyproject.toml:dev"
    wait $!
    # lm-eval's table writer asks for an older chardet than Leyden does, and works with the newer.
    PATH=$venv/bin:$PATH install --no-compile --no-warn-conflicts --no-build-isolation \
      -Cbuild-dir="$root/build/dev" --editable "${root}[extract]"
    echo "$root $stamp" >"$venv/stamp"
  fi
  export PATH=$venv/bin:$PATH
  unset PYTHONDONTWRITEBYTECODE # nothing was compiled above, and the tests start Python hundreds of times
  cd "$root" || exit
}
