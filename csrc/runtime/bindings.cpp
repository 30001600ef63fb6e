// The Python face of the kernels. Every shape and index is checked here, before a kernel sees it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cfloat>
#include <stdexcept>

#include "kernels.h"
#include "runtime/mapping_guard.h"
#include "runtime/queue.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace leyden {
namespace {

#define REQUIRE(condition) \
  if (!(condition)) throw std::invalid_argument(std::string(__func__) + " needs " #condition)

template <class T>
using Array = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;
template <class T>
using Vector = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Bytes = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

template <class T>
int64_t length(const Vector<T>& v) { return static_cast<int64_t>(v.size()); }

template <class A, class B>
bool same_shape(Rows<A> a, Rows<B> b) { return a.count == b.count && a.width == b.width; }

// A matrix that keeps the memory of its weights alive.
struct OwnedMatrix {
  Matrix matrix;
  Bytes data;
  std::optional<Bytes> scales;

  OwnedMatrix(Format format, Bytes data_, std::optional<Bytes> scales_, float scale) : data(data_), scales(scales_) {
    const auto rows = static_cast<int64_t>(data.shape(0)), bytes = static_cast<int64_t>(data.shape(1));
    const int64_t columns = bytes / block_of(format).bytes * block_of(format).columns;
    matrix = {format, rows, columns, data.data(), scales ? scales->data() : nullptr, scale};
    REQUIRE(rows > 0 && columns > 0 && matrix.row_bytes() == bytes);
    REQUIRE(scales.has_value() == (matrix.row_scales() > 0));
    if (!scales) return;
    if (format == Format::kFP8Blocks && scales->shape(0) != data.shape(0)) matrix.rows_sharing_scales = kFP8Block;
    REQUIRE(static_cast<int64_t>(scales->shape(0)) == (rows - 1) / matrix.rows_sharing_scales + 1);
    REQUIRE(static_cast<int64_t>(scales->shape(1)) == matrix.row_scales());
  }
};

struct Experts {
  std::vector<OwnedMatrix> owners;
  std::vector<Matrix> up, down, gate;

  Experts(const std::vector<OwnedMatrix>& ups, const std::vector<OwnedMatrix>& downs, const std::vector<OwnedMatrix>& gates) {
    REQUIRE(!ups.empty() && ups.size() == downs.size() && (gates.empty() || gates.size() == ups.size()));
    for (size_t e = 0; e < ups.size(); ++e) {
      up.push_back(ups[e].matrix);
      down.push_back(downs[e].matrix);
      owners.insert(owners.end(), {ups[e], downs[e]});
      REQUIRE(up[e].rows == up[0].rows && up[e].columns == up[0].columns);
      REQUIRE(down[e].rows == down[0].rows && down[e].columns == up[0].rows);
      if (gates.empty()) continue;
      gate.push_back(owners.emplace_back(gates[e]).matrix);
      REQUIRE(gate[e].rows == up[0].rows && gate[e].columns == up[0].columns);
    }
  }
};

// A guard that keeps its mapping alive.
struct OwnedGuard {
  Vector<uint8_t> buffer;
  MappingGuard guard;

  explicit OwnedGuard(Vector<uint8_t> buffer_) : buffer(buffer_), guard(buffer.data(), buffer.size()) {}
};

// A step's segments, and the extents that they reach.
struct Layout {
  std::vector<Segment> segments;
  int64_t rows = 0, slots = 0, pages = 0;
  mutable int64_t slot_limit = INT64_MAX, page_limit = INT64_MAX;

  using Listed = std::vector<std::tuple<int32_t, int32_t, int32_t, std::vector<int32_t>, int32_t>>;

  explicit Layout(const Listed& list) {
    for (const auto& [count, position, slot, table, tentative] : list) {
      REQUIRE(count > 0 && position >= 0 && slot >= 0 && tentative >= 0 && tentative <= count);
      REQUIRE(std::ssize(table) * kPageTokens >= int64_t{position} + count);
      for (const int32_t page : table) {
        REQUIRE(page >= 0);
        pages = std::max(pages, int64_t{page} + 1);
      }
      segments.push_back({rows, count, position, slot, table, tentative});
      rows += count;
      slots = std::max(slots, int64_t{slot} + 1);
    }
  }

  // Whether it lies within so many. The least is remembered, for `assign`.
  bool within_slots(int64_t count) const { return slots <= (slot_limit = std::min(slot_limit, count)); }
  bool within_pages(int64_t count) const { return pages <= (page_limit = std::min(page_limit, count)); }

  // In place, so that recorded kernels see the change. Nothing that they were checked for may differ.
  void assign(const Layout& other) {
    REQUIRE(std::ranges::equal(segments, other.segments, {}, &Segment::count, &Segment::count));
    REQUIRE(other.slots <= slot_limit && other.pages <= page_limit);
    std::ranges::copy(other.segments, segments.begin());
    slots = other.slots;
    pages = other.pages;
  }
};

// The arguments of kernels that this thread has collected, and which must outlive their calls.
thread_local std::vector<nb::object>* held = nullptr;

struct Hold {
  static void precall(PyObject** arguments, size_t count, nb::detail::cleanup_list*) {
    for (size_t i = 1; held && i < count; ++i) held->push_back(nb::borrow(arguments[i]));
  }
  static void postcall(PyObject**, size_t, nb::handle) {}
};

// Kernels that can be run any number of times, on whatever their arguments hold by then.
struct Recording {
  const void* owner;
  std::vector<nb::object> arguments;
  std::vector<BoundKernel> kernels;
};

// For one thread at a time.
class Cpu {
 public:
  Cpu(const std::string& tier, int threads, bool narrow_kv)
      : kernels_(find(tier)), narrow_kv_(narrow_kv), pool_(checked(threads)) {}

  void scale_rows(const OwnedMatrix& w, Out multipliers) {
    REQUIRE(w.matrix.format == Format::kBF16 && multipliers.count == 1 && multipliers.width == w.matrix.rows);
    run(kernels_.scale_rows, w.matrix, multipliers.data);
  }

  void linear(In x, const OwnedMatrix& w, Out y) {
    REQUIRE(x.width == w.matrix.columns && y.count == x.count && y.width == w.matrix.rows);
    run(kernels_.linear, x, w.matrix, y);
  }

  void route(In logits, Vector<float> bias, bool softmax, bool normalise, float scale, Rows<int32_t> chosen, Out weights) {
    REQUIRE(length(bias) == logits.width && chosen.width <= logits.width);
    REQUIRE(chosen.count == logits.count && same_shape(chosen, weights));
    run(kernels_.route, logits, bias.data(), softmax, normalise, scale, chosen, weights);
  }

  void moe(In x, const Experts& experts, Rows<const int32_t> chosen, In weights, Out y) {
    REQUIRE(x.width == experts.up[0].columns && y.count == x.count && y.width == experts.down[0].rows);
    REQUIRE(chosen.count == x.count && same_shape(chosen, weights));
    const auto checked = +[](Pool& pool, const Kernels* kernels, const Moe& in, Out out) {  // once they are chosen
      for (int64_t row = 0; row < in.chosen.count; ++row)
        for (const int32_t expert : std::span(in.chosen[row], in.chosen.width))
          REQUIRE(expert >= 0 && expert < std::ssize(in.up));
      kernels->moe(pool, in, out);
    };
    run(checked, &kernels_, Moe{x, experts.up, experts.down, experts.gate, chosen, weights}, y);
  }

  void conv(In x, In taps, Vector<float> bias, Out states, const Layout& layout, Out y) {
    REQUIRE(same_shape(x, y) && x.count == layout.rows);
    REQUIRE(taps.count > 0 && taps.width == x.width && length(bias) == x.width);
    REQUIRE(layout.within_slots(states.count) && states.width == (taps.count - 1) * x.width);
    run(kernels_.conv, x, taps, bias.data(), states, Segments(layout.segments), y);
  }

  void scan(In x, In b, In c, In dt, Vector<float> a, Vector<float> d, Vector<float> dt_bias, int64_t groups,
            Out states, const Layout& layout, Out y) {
    const int64_t heads = dt.width;
    REQUIRE(same_shape(x, y) && same_shape(b, c) && x.count == layout.rows && b.count == x.count && dt.count == x.count);
    REQUIRE(heads > 0 && length(a) == heads && length(d) == heads && length(dt_bias) == heads);
    REQUIRE(groups > 0 && heads % groups == 0 && b.width % groups == 0 && x.width % heads == 0);
    REQUIRE(layout.within_slots(states.count) && states.width == x.width * (b.width / groups));
    run(kernels_.scan, Scan{x, b, c, dt, a.data(), d.data(), dt_bias.data(), groups, states, layout.segments}, y);
  }

  void delta(In q, In k, In v, In dt, In beta, Vector<float> a, Vector<float> dt_bias, int64_t key_heads, bool tiled,
             Out states, const Layout& layout, Out y) {
    const int64_t heads = dt.width;
    REQUIRE(same_shape(v, y) && same_shape(q, k) && same_shape(dt, beta));
    REQUIRE(v.count == layout.rows && k.count == v.count && dt.count == v.count);
    REQUIRE(heads > 0 && length(a) == heads && length(dt_bias) == heads && v.width % heads == 0);
    REQUIRE(key_heads > 0 && heads % key_heads == 0 && k.width % key_heads == 0);
    REQUIRE(layout.within_slots(states.count) && states.width == v.width * (k.width / key_heads));
    run(kernels_.delta, Delta{q, k, v, dt, beta, a.data(), dt_bias.data(), key_heads, tiled, states, layout.segments}, y);
  }

  void remember(In k, In v, int64_t head_dim, Rows<uint8_t> cache, const Layout& layout, bool ring) {
    run(kernels_.remember, paged(k, v, head_dim, cache, layout, ring));
  }

  void attention(In q, In k, In v, int64_t head_dim, Rows<uint8_t> cache, const Layout& layout, int64_t skip,
                 int64_t window, bool causal, Vector<float> sinks, Out y) {
    Attention in = paged(k, v, head_dim, cache, layout, window > 0);
    REQUIRE(same_shape(q, y) && q.count == k.count && q.width > 0 && q.width % k.width == 0);
    REQUIRE(skip >= 0 && skip < kPageTokens && window >= 0);
    REQUIRE(length(sinks) == 0 || length(sinks) == q.width / head_dim);
    for (const Segment& segment : in.segments)
      REQUIRE(!in.ring || window <= in.ring_pages() * kPageTokens - segment.count + 1);
    in.q = q;
    in.skip = skip;
    in.window = window;
    in.causal = causal;
    in.sinks = length(sinks) ? sinks.data() : nullptr;
    run(kernels_.attention, in, y);
  }

  void rope(In x, In cos, In sin, int64_t head_dim, bool interleaved, Out y) {
    REQUIRE(same_shape(x, y) && same_shape(cos, sin) && cos.count == x.count);
    REQUIRE(cos.width > 0 && head_dim >= 2 * cos.width && x.width % head_dim == 0);
    run(kernels_.rope, x, cos, sin, head_dim, interleaved, y);
  }

  void rms_norm(In x, Vector<float> weight, int64_t groups, float eps, Out y) {
    REQUIRE(same_shape(x, y) && length(weight) == x.width && groups > 0 && x.width % groups == 0);
    run(kernels_.rms_norm, x, weight.data(), groups, eps, y);
  }

  void add(In a, In b, Out y) {
    REQUIRE(same_shape(a, y) && same_shape(a, b));
    run(kernels_.add, a, b, y);
  }

  void relu2(In x, Out y) {
    REQUIRE(same_shape(x, y));
    run(kernels_.relu2, x, y);
  }

  void silu_gate(In x, In gate, Out y) {
    REQUIRE(same_shape(x, y) && same_shape(x, gate));
    run(kernels_.silu_gate, x, gate, y);
  }

  void sigmoid_gate(In x, In gate, Out y) {
    REQUIRE(same_shape(x, y) && gate.count == x.count && (gate.width == x.width || gate.width == 1));
    run(kernels_.sigmoid_gate, x, gate, y);
  }

  void unzip(In x, int64_t columns, Out even, Out odd) {
    REQUIRE(same_shape(even, odd) && even.count == x.count && x.width == 2 * even.width);
    REQUIRE(columns > 0 && even.width % columns == 0);
    run(kernels_.unzip, x, columns, even, odd);
  }

  void log_softmax(In logits, Out y) {
    REQUIRE(same_shape(logits, y));
    run(kernels_.log_softmax, logits, y);
  }

  int64_t sample(Vector<float> logits, float temperature, int64_t top_k, float top_p, uint64_t key) {
    REQUIRE((temperature == 0 || (temperature >= FLT_MIN && temperature <= FLT_MAX)) && top_p >= 0);
    const nb::gil_scoped_release unlocked;
    return kernels_.sample(pool_, logits.data(), length(logits), Sampling{temperature, top_p, top_k, key});
  }

  double probe(Ceiling kind, In memory) { return kernels_.probe(pool_, kind, memory); }

  // Starts a rehearsal anew, and returns the rounds of the last.
  std::vector<std::tuple<int64_t, double, double>> rehearse() {
    std::vector<std::tuple<int64_t, double, double>> rounds;
    if (pool_.rehearsal)
      for (const auto& round : *pool_.rehearsal) rounds.emplace_back(round.tasks, round.seconds, round.busiest_seconds);
    pool_.rehearsal.emplace();
    return rounds;
  }

  // What `calls` returns, and the kernels that it called. None of them has run.
  std::tuple<nb::object, Recording> record(const nb::callable& calls) {
    REQUIRE(!held);
    Recording recording{this, {}, {}};
    nb::object result;
    held = &recording.arguments;
    try {
      result = calls();
    } catch (...) {
      held = nullptr;
      queue.take();
      throw;
    }
    held = nullptr;
    recording.kernels = queue.take();
    return {result, std::move(recording)};
  }

  void play(const Recording& recording) {
    REQUIRE(!held && recording.owner == this);
    const nb::gil_scoped_release unlocked;
    queue.run(recording.kernels);
  }

  Queue queue;

 private:
  static const Kernels& find(const std::string& tier) {
    for (const Kernels* kernels : supported_tiers())
      if (tier == kernels->name) return *kernels;
    throw std::invalid_argument("this CPU cannot run the kernel tier " + tier);
  }

  Attention paged(In k, In v, int64_t head_dim, Rows<uint8_t> cache, const Layout& layout, bool ring) const {
    REQUIRE(same_shape(k, v) && k.count == layout.rows && head_dim > 0 && k.width > 0 && k.width % head_dim == 0);
    REQUIRE(reinterpret_cast<uintptr_t>(cache.data) % 4 == 0 && cache.stride % 4 == 0);
    const Attention in{{}, k, v, head_dim, cache, layout.segments, narrow_kv_, ring};
    REQUIRE(ring ? layout.within_slots(cache.count) : layout.within_pages(cache.count));
    REQUIRE(in.ring_pages() > 0 && cache.width == (ring ? in.ring_pages() : 1) * in.page_bytes());
    return in;
  }

  static int checked(int threads) {
    REQUIRE(threads > 0);
    return threads;
  }

  template <class... Parameters, class... Arguments>
  void run(void (*kernel)(Pool&, Parameters...), const Arguments&... arguments) {
    queue.add([=, this] { kernel(pool_, arguments...); });
    if (!held) flush();
  }

  void flush() {
    const nb::gil_scoped_release unlocked;
    queue.run(queue.take());
  }

  const Kernels& kernels_;
  const bool narrow_kv_;
  Pool pool_;
};

}  // namespace
}  // namespace leyden

// Rows from a 2-D array whose columns are adjacent. It never converts: output would go to a copy.
template <class T>
struct nb::detail::type_caster<leyden::Rows<T>> {
  using Inner = make_caster<leyden::Array<T>>;
  NB_TYPE_CASTER(leyden::Rows<T>, Inner::Name)
  Inner inner;

  bool from_python(handle source, uint8_t, cleanup_list* cleanup) noexcept {
    if (!inner.from_python(source, 0, cleanup)) return false;
    const auto& array = inner.value;
    value = {array.data(), static_cast<int64_t>(array.shape(0)), static_cast<int64_t>(array.shape(1)), array.stride(0)};
    return value.count == 0 || value.width <= 1 || array.stride(1) == 1;
  }
};

NB_MODULE(_kernels, m) {
  using namespace leyden;
  m.def("head_page_bytes", &head_page_bytes);
  m.def("tiers", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_tiers()) names.push_back(kernels->name);
    return names;
  });
  nb::enum_<Format>(m, "Format")
      .value("F32", Format::kF32)
      .value("BF16", Format::kBF16)
      .value("SCALED_BF16", Format::kScaledBF16)
      .value("FP8", Format::kFP8)
      .value("NVFP4", Format::kNVFP4)
      .value("F16", Format::kF16)
      .value("FP8_ROWS", Format::kFP8Rows)
      .value("Q4_0", Format::kQ4_0)
      .value("Q5_0", Format::kQ5_0)
      .value("Q5_1", Format::kQ5_1)
      .value("Q8_0", Format::kQ8_0)
      .value("Q4_K", Format::kQ4_K)
      .value("Q5_K", Format::kQ5_K)
      .value("Q6_K", Format::kQ6_K)
      .value("MXFP4", Format::kMXFP4)
      .value("GGUF_NVFP4", Format::kGgufNVFP4)
      .value("Q4_1", Format::kQ4_1)
      .value("Q2_K", Format::kQ2_K)
      .value("Q3_K", Format::kQ3_K)
      .value("IQ3_XXS", Format::kIQ3_XXS)
      .value("IQ3_S", Format::kIQ3_S)
      .value("IQ4_NL", Format::kIQ4_NL)
      .value("IQ4_XS", Format::kIQ4_XS)
      .value("FP8_BLOCKS", Format::kFP8Blocks);
  nb::enum_<Ceiling>(m, "Ceiling")
      .value("read", Ceiling::kRead)
      .value("float32", Ceiling::kFloat)
      .value("int16", Ceiling::kShort)
      .value("int8", Ceiling::kByte)
      .value("bfloat16", Ceiling::kTiles);
  nb::class_<OwnedMatrix>(m, "Matrix")
      .def(nb::init<Format, Bytes, std::optional<Bytes>, float>(), "format"_a, "data"_a, "scales"_a.none(), "scale"_a)
      .def_prop_ro("rows", [](const OwnedMatrix& w) { return w.matrix.rows; });
  nb::class_<Experts>(m, "Experts")
      .def(nb::init<const std::vector<OwnedMatrix>&, const std::vector<OwnedMatrix>&, const std::vector<OwnedMatrix>&>())
      .def_prop_ro("rows", [](const Experts& experts) { return experts.down[0].rows; });
  nb::class_<OwnedGuard>(m, "MappingGuard")
      .def(nb::init<Vector<uint8_t>>(), "buffer"_a.noconvert())  // a converted array would be a copy
      .def_prop_ro("faulted", [](const OwnedGuard& owned) { return owned.guard.faulted(); });
  nb::class_<Layout>(m, "Layout").def(nb::init<const Layout::Listed&>()).def("assign", &Layout::assign);
  nb::class_<Recording>(m, "Recording");
  const nb::call_policy<Hold> hold{};
  nb::class_<Cpu>(m, "Cpu")
      .def(nb::init<const std::string&, int, bool>())
      .def("scale_rows", &Cpu::scale_rows, hold)
      .def("record", &Cpu::record)
      .def("play", &Cpu::play)
      .def("seconds", [](const Cpu& cpu) { return cpu.queue.seconds; })
      .def("itemise", [](Cpu& cpu) { return cpu.queue.itemise = true, std::exchange(cpu.queue.items, {}); })
      .def("probe", &Cpu::probe)
      .def("rehearse", &Cpu::rehearse)
      .def("add", &Cpu::add, hold)
      .def("linear", &Cpu::linear, hold)
      .def("route", &Cpu::route, hold)
      .def("moe", &Cpu::moe, hold)
      .def("conv", &Cpu::conv, hold)
      .def("scan", &Cpu::scan, hold)
      .def("delta", &Cpu::delta, hold)
      .def("remember", &Cpu::remember, hold)
      .def("attention", &Cpu::attention, hold)
      .def("rope", &Cpu::rope, hold)
      .def("rms_norm", &Cpu::rms_norm, hold)
      .def("relu2", &Cpu::relu2, hold)
      .def("silu_gate", &Cpu::silu_gate, hold)
      .def("sigmoid_gate", &Cpu::sigmoid_gate, hold)
      .def("unzip", &Cpu::unzip, hold)
      .def("log_softmax", &Cpu::log_softmax, hold)
      .def("sample", &Cpu::sample);
}
