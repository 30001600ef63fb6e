// Runs the kernels of the fastest tier for emulated.py, where there is no Python. It answers requests on standard
// input. A request is an op's name and then its arguments; each comes as an array: two 64-bit sizes
// (rows, bytes in a row) and the bytes. The reply is the bytes of them all, as the kernel left them.
#include <cstdio>
#include <cstdlib>
#include <list>
#include <string>
#include <tuple>
#include <type_traits>

#include "kernels.h"

using namespace leyden;

struct Array {
  int64_t rows, row_bytes;
  std::vector<uint8_t> bytes;
};

// What the current request's arguments point into.
std::list<Array> arrays;
std::list<std::vector<Matrix>> matrix_lists;
std::vector<Segment> segments;

Array& receive() {
  int64_t sizes[2];
  if (std::fread(sizes, 8, 2, stdin) != 2) std::exit(arrays.empty() ? 0 : 2);
  arrays.push_back({sizes[0], sizes[1], std::vector<uint8_t>(sizes[0] * sizes[1])});
  auto& bytes = arrays.back().bytes;
  if (std::fread(bytes.data(), 1, bytes.size(), stdin) != bytes.size()) std::exit(2);
  return arrays.back();
}

template <class T>
void receive_into(Rows<T>& rows) {
  Array& array = receive();
  const int64_t width = array.row_bytes / sizeof(T);
  rows = {reinterpret_cast<T*>(array.bytes.data()), array.rows, width, width};
}

// The next argument.
template <class T>
T read() {
  if constexpr (std::is_pointer_v<T>) {
    Array& array = receive();
    return array.bytes.empty() ? nullptr : reinterpret_cast<T>(array.bytes.data());
  } else if constexpr (std::is_floating_point_v<T>) {
    return *read<const double*>();
  } else if constexpr (std::is_scalar_v<T>) {
    return static_cast<T>(*read<const int64_t*>());
  } else {
    T rows;
    receive_into(rows);
    return rows;
  }
}

int64_t number() { return read<int64_t>(); }
In in() { return read<In>(); }
const float* floats() { return read<const float*>(); }

// Arguments within braces are read in order.
template <>
Matrix read() {
  const auto format = read<Format>();
  const auto data = read<Rows<uint8_t>>();
  const int64_t columns = data.width / block_of(format).bytes * block_of(format).columns;
  const auto scales = read<Rows<uint8_t>>();
  const int64_t rows_sharing_scales = format == Format::kFP8Blocks && scales.count < data.count ? kFP8Block : 1;
  return {format, data.count, columns, data.data, scales.width ? scales.data : nullptr, read<float>(), rows_sharing_scales};
}

std::span<const Matrix> matrices() {
  auto& list = matrix_lists.emplace_back(number());
  for (Matrix& matrix : list) matrix = read<Matrix>();
  return list;
}

template <>
Segments read() {
  segments.resize(number());
  int64_t row = 0;
  for (Segment& segment : segments) {
    const auto pages = read<Rows<int32_t>>();
    segment = {row, number(), number(), number(), {pages.data, pages.data + pages.width}, number()};
    row += segment.count;
  }
  return segments;
}

template <>
Moe read() { return {in(), matrices(), matrices(), matrices(), read<Rows<const int32_t>>(), in()}; }

template <>
Scan read() { return {in(), in(), in(), in(), floats(), floats(), floats(), number(), read<Out>(), read<Segments>()}; }

template <>
Delta read() {
  return {in(), in(), in(), in(), in(), floats(), floats(), number(), read<bool>(), read<Out>(), read<Segments>()};
}

template <>
Attention read() {
  return {in(),         in(),         in(),     number(), read<Rows<uint8_t>>(), read<Segments>(),
          read<bool>(), read<bool>(), number(), number(), read<bool>(),          floats()};
}

template <>
Sampling read() { return {read<float>(), read<float>(), number(), read<uint64_t>()}; }

template <class Result, class... Parameters>
Result call(Pool& pool, Result (*kernel)(Pool&, Parameters...)) {
  const std::tuple<std::decay_t<Parameters>...> arguments{read<std::decay_t<Parameters>>()...};
  return std::apply([&](const auto&... each) { return kernel(pool, each...); }, arguments);
}

void run(Pool& pool, const Kernels& kernels, const std::string& op) {
#define OP(name) \
  if (op == #name) return call(pool, kernels.name);
  OP(scale_rows) OP(linear) OP(route) OP(moe) OP(conv) OP(scan) OP(delta) OP(remember) OP(attention) OP(rope)
  OP(rms_norm) OP(add) OP(relu2) OP(silu_gate) OP(sigmoid_gate) OP(unzip) OP(log_softmax)
  if (op != "sample") std::exit(3);
  const int64_t token = call(pool, kernels.sample);
  *read<int64_t*>() = token;
}

int main() {
  const Kernels& kernels = *supported_tiers().front();
  Pool pool(2);
  std::printf("%s\n", kernels.name);
  for (;;) {
    std::fflush(stdout);
    const Array& name = receive();
    run(pool, kernels, {name.bytes.begin(), name.bytes.end()});
    for (const Array& array : arrays) std::fwrite(array.bytes.data(), 1, array.bytes.size(), stdout);
    arrays.clear();
    matrix_lists.clear();
  }
}
