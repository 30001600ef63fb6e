// Runs the kernels of the fastest tier for test_arm.py, where there is no Python. The argument is an op, and
// standard input has its arrays, each as two 64-bit sizes (rows, bytes in a row) and the bytes.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <string>

#include "kernels.h"

using namespace leyden;

template <class T>
Rows<T> next() {
  static std::list<std::vector<uint8_t>> kept;
  int64_t sizes[2] = {};
  if (std::fread(sizes, 8, 2, stdin) != 2) std::exit(2);
  auto& bytes = kept.emplace_back(sizes[0] * sizes[1]);
  if (std::fread(bytes.data(), 1, bytes.size(), stdin) != bytes.size()) std::exit(2);
  const int64_t width = sizes[1] / sizeof(T);
  return {reinterpret_cast<T*>(bytes.data()), sizes[0], width, width};
}

int64_t number() { return *next<int64_t>().data; }
In floats() { return next<const float>(); }

int main(int, char** arguments) {
  const Kernels& kernels = *supported_tiers().front();
  const std::string op = arguments[1];
  Pool pool(2);
  std::fputs(kernels.name, stderr);
  const In x = floats();
  const Out y = next<float>();
  const int64_t chunk = number();
  // Calls body(rows of an input, segments, rows of the output) for each chunk of one sequence.
  const auto chunks = [&](const auto& body) {
    for (int64_t at = 0; at < x.count; at += chunk) {
      const int64_t count = std::min(chunk, x.count - at);
      const auto part = [&](auto rows) { return decltype(rows){rows[at], count, rows.width, rows.stride}; };
      const Segment segment{0, count, at, 0, {0, 1, 2, 3, 4}, 0};
      body(part, Segments(&segment, 1), part(y));
    }
  };
  if (op == "linear") {
    const auto format = static_cast<Format>(number());
    const auto data = next<uint8_t>(), scales = next<uint8_t>();
    const Matrix m{format, data.count, x.width, data.data, scales.count ? scales.data : nullptr, *floats().data};
    if (format == Format::kScaledBF16) kernels.scale_rows(pool, m, reinterpret_cast<float*>(scales.data));
    chunks([&](auto part, Segments, Out out) { kernels.linear(pool, part(x), m, out); });
  } else if (op == "attention") {
    const In k = floats(), v = floats();
    const bool narrow = number();
    const int64_t bytes = head_page_bytes(k.width, narrow);
    std::vector<uint8_t> pages(5 * bytes);
    chunks([&](auto part, Segments segments, Out out) {
      kernels.attention(pool, {part(x), part(k), part(v), k.width, {pages.data(), 5, bytes, bytes}, segments, narrow}, out);
    });
  } else if (op == "mamba") {  // conv, scan, gate and norm
    const In taps = floats(), bias = floats(), b = floats(), c = floats(), dt = floats(), a = floats();
    const Out past = next<float>(), state = next<float>(), spare = next<float>();
    chunks([&](auto part, Segments segments, Out out) {
      const In convolved{spare.data, out.count, x.width, x.width}, scanned{out.data, out.count, x.width, x.width};
      kernels.conv(pool, part(x), taps, bias.data, past, segments, spare);
      kernels.scan(pool, {convolved, part(b), part(c), part(dt), a.data, a.data, a.data, 1, state, segments}, out);
      kernels.silu_gate(pool, scanned, part(x), out);
      kernels.rms_norm(pool, scanned, bias.data, 1, 1e-5f, out);
    });
  } else if (op == "delta") {
    const In q = floats(), k = floats(), dt = floats(), a = floats();
    const Out state = next<float>();
    chunks([&](auto part, Segments segments, Out out) {
      kernels.delta(pool, {part(q), part(k), part(x), part(dt), part(dt), a.data, a.data, 1, false, state, segments}, out);
    });
  }
  std::fwrite(y.data, sizeof(float), y.count * y.width, stdout);
}
