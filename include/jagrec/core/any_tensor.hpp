#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include "jagrec/core/backend.hpp"
#include "jagrec/core/cpu.hpp"
#include "jagrec/core/dim.hpp"
#include "jagrec/core/dtype.hpp"
#include "jagrec/core/error.hpp"
#include "jagrec/core/random.hpp"
#include "jagrec/core/shape.hpp"
#include "jagrec/core/table_format.hpp"
#include "jagrec/core/weight_info.hpp"

namespace jagrec {

/// The number of a value in a graph.
using ValueId = Index;

/// Stands for an optional operand that was left out.
inline constexpr ValueId no_value = -1;

/// What a kernel sees of a tensor: contiguous elements that it does not own.
struct TensorRef : TensorType {
  void* address = nullptr;

  /// The elements. `T` must match `dtype`, which the op's shape rule has checked. Null if the tensor is absent.
  template <class T>
  T* data() const {
    return static_cast<T*>(address);
  }
};

template <Element T, Backend B>
class Tensor;

namespace detail {

struct TensorHints;  // graph/size_hint.hpp

/// What a tensor's `owner` is.
enum class Storage : std::uint8_t {
  other,
  allocated,         ///< Memory from its backend.
  private_mapping,   ///< A whole file, mapped copy-on-write.
  read_only_mapping  ///< A whole file, mapped for the library's own reading.
};

struct Initializer;

/// What a tensor means to `trace`.
struct TraceState {
  ValueId value = no_value;    // Its place in the graph, if it is traced.
  std::int8_t batch_axis = 0;  // The axis that tracing makes dynamic.
  std::shared_ptr<const TensorHints> hints{};
};

/// What a tensor means as a model's weight.
struct ParameterState {
  bool frozen = false;
  std::shared_ptr<WeightInfo> info{};                // Null unless it is a table's, or deferred.
  std::shared_ptr<const Initializer> initializer{};  // Null unless it is deferred.
};

/// The part of a tensor that is the same on every backend.
struct TensorState {
  TensorType type{};
  void* address = nullptr;        // Null while deferred or traced.
  std::shared_ptr<void> owner{};  // Null if borrowed.
  Index row_stride = 0;           // Elements between the rows of a view of columns; 0 if contiguous.
  bool read_only = false;
  bool offsets_checked = false;  // It is the offsets of a batch, and is known never to fall.
  Storage storage = Storage::other;
  TraceState trace{};
  ParameterState parameter{};

  /// Gives a copy of `original` all that it says but where its elements are.
  void describe_as(const TensorState& original) {
    trace.batch_axis = original.trace.batch_axis;
    trace.hints = original.trace.hints;
    parameter.frozen = original.parameter.frozen;
    if (original.parameter.info) parameter.info = original.parameter.info->of_copy();
  }

  /// Leaves a vector of no elements. Field by field, which is much faster than assigning a new state.
  void clear_after_move() noexcept {
    type.shape = Shape::empty_vector();
    address = nullptr;
    row_stride = 0;
    read_only = offsets_checked = parameter.frozen = false;
    storage = Storage::other;
    trace.value = no_value;
    trace.batch_axis = 0;
  }

  bool deferred() const { return address == nullptr && type.bytes() > 0; }
};

/// The library's way in to a tensor's state.
struct TensorAccess {
  template <class AnyTensor>
  static auto& state(AnyTensor& tensor) {
    return tensor.state_;
  }
};

template <class AnyTensor>
auto& state_of(AnyTensor& tensor) {
  return TensorAccess::state(tensor);
}

/// Stops the compilation of code that needs real data under a trace.
template <Backend B>
constexpr void require_data() {
  require_eager<Eager<B>>();
}

/// Stops the compilation of a conversion between backends, with a sentence where there would be "no matching call".
template <class Expected, class Given>
Expected require_backend(const Given& given) {
  static_assert(std::same_as<Expected, Given>,
                "this value is on another backend: move it with to(value, backend), or in a model give its type the B "
                "of the model");
  return given;
}

}  // namespace detail

/// A tensor whose element type is known at run time: what pytree leaves and table weights are. Like Tensor, which
/// derives from it, it is a handle: copies share their elements. The default value is an absent tensor.
template <Backend B = Cpu>
class AnyTensor {
 public:
  using BackendType = B;

  AnyTensor() = default;

  // Out of line, for the reason in core/handle.hpp. A tensor that has been moved from has no elements.
  [[gnu::noinline]] AnyTensor(const AnyTensor&) = default;
  [[gnu::noinline]] AnyTensor& operator=(const AnyTensor&) = default;
  [[gnu::noinline]] ~AnyTensor() = default;
  [[gnu::noinline]] AnyTensor(AnyTensor&& other) noexcept
      : state_(std::move(other.state_)), backend_(std::move(other.backend_)) {
    other.state_.clear_after_move();
  }
  [[gnu::noinline]] AnyTensor& operator=(AnyTensor&& other) noexcept {
    if (this == &other) return *this;
    state_ = std::move(other.state_);
    backend_ = std::move(other.backend_);
    other.state_.clear_after_move();
    return *this;
  }

  AnyTensor(detail::TensorState state, B backend) : state_(std::move(state)), backend_(std::move(backend)) {}

  /// A tensor with uninitialised elements.
  static AnyTensor empty(const TensorType& type, const B& backend = {}) {
    detail::require_data<B>();
    if (type.shape.numel() == dynamic) detail::fail("Tensor", "expected sizes of 0 or more, got ", type.shape);
    std::shared_ptr<void> owner = backend.allocate(type.bytes());
    return {{.type = type, .address = owner.get(), .owner = owner, .storage = detail::Storage::allocated}, backend};
  }

  /// The dtype and shape. Under a trace, some sizes are `dynamic`.
  const TensorType& type() const { return state_.type; }
  DType dtype() const { return state_.type.dtype; }
  int rank() const { return state_.type.shape.rank(); }
  const B& backend() const { return backend_; }

  /// A Shape. Under a trace, Dims, whose dynamic sizes stand for this tensor's in each run.
  decltype(auto) shape() const {
    if constexpr (Eager<B>) {
      return (state_.type.shape);
    } else {
      Dims sizes;
      for (int axis = 0; axis < rank(); ++axis) sizes.push_back(size(axis));
      return sizes;
    }
  }

  /// An Index, or under a trace a Dim. A negative axis counts from the end.
  auto size(int axis) const {
    if (axis < 0 && axis >= -rank()) axis += rank();
    const Index fixed = state_.type.shape[axis];
    if constexpr (Eager<B>) {
      return fixed;
    } else {
      return fixed != dynamic ? Dim(fixed) : detail::symbolic({state_.trace.value, axis, "", backend_.recording});
    }
  }

  auto numel() const { return shape().numel(); }

  /// False only for a view of some of a matrix's columns.
  bool is_contiguous() const { return state_.row_stride == 0; }

  /// True if it has a shape but no elements yet, as the weights of a deferred module do.
  bool is_deferred() const { return Eager<B> && state_.deferred(); }

  /// True if training leaves it alone. See `freeze`.
  bool is_frozen() const { return state_.parameter.frozen || state_.read_only; }

  /// The same tensor with its element type known at compile time. Throws if that is not `T`.
  template <Element T>
  Tensor<T, B> as() const {
    return Tensor<T, B>(*this);
  }

  /// A contiguous copy of the elements.
  AnyTensor clone() const {
    AnyTensor copy = empty(type(), backend_);
    copy_to(copy.state_.address);
    copy.state_.describe_as(state_);
    return copy;
  }

  /// This tensor if it is contiguous, otherwise a copy that is.
  AnyTensor contiguous() const {
    if constexpr (Eager<B>) {
      if (!is_contiguous()) return clone();
    }
    return *this;
  }

  /// Writes the elements, in row-major order, to `type().bytes()` of memory that the backend can reach. On a GPU the
  /// copy is only queued.
  void copy_to(void* destination) const {
    expect_elements("Tensor");
    if (is_contiguous()) return backend_.copy_rows(destination, state_.address, 1, type().bytes(), 0);
    const Index element = size_of(dtype());
    backend_.copy_rows(destination, state_.address, size(0), size(1) * element, state_.row_stride * element);
  }

 protected:
  void expect_elements(std::string_view operation) const {
    detail::require_data<B>();
    if (is_deferred()) detail::fail(operation, "this ", type(), " is deferred: it has a shape but no elements yet");
  }

 private:
  friend detail::TensorAccess;

  detail::TensorState state_;
  B backend_;
};

namespace detail {

/// What a deferred tensor will hold: number i is the stream's number i, uniform between the bounds. So a value does not
/// depend on the threads that make it, or on which other rows exist.
struct Initializer {
  RandomStream stream;
  float low;
  float high;
  Index width;  // Numbers in a row, which a quantized tensor's shape does not tell.
  DataType format = DataType::fp32;
  Index first = 0;    // In a block of a table, the place in the stream of its first number,
  Index skipped = 0;  // and how many numbers lie between its rows.

  constexpr float number(Index row, Index column) const {
    return stream.uniform(first + row * (width + skipped) + column, low, high);
  }

  /// That of some of the columns of a whole table, from some row on.
  Initializer block(Index first_row, Index first_column, Index columns) const {
    return width == 0
               ? *this
               : Initializer{stream, low, high, columns, format, first_row * width + first_column, width - columns};
  }
};

/// For a tensor of any type whose bytes will all be zero. It is known by its width of 0.
inline Initializer zero_initializer() { return {RandomStream(0), 0, 0, 0}; }

/// A tensor with a type but no elements. The address of its initializer tells it from others of that type.
template <Backend B>
AnyTensor<B> deferred_tensor(const TensorType& type, const Initializer& initializer, bool frozen = false) {
  return {{.type = type,
           .parameter = {frozen, std::make_shared<WeightInfo>(), std::make_shared<const Initializer>(initializer)}},
          B{}};
}

template <Backend B>
const Initializer& initializer_of(const AnyTensor<B>& deferred) {
  return *state_of(deferred).parameter.initializer;
}

/// Notes in this handle, and those made from it, that it is the weight of a table.
template <Backend B>
void mark_as_table(AnyTensor<B>& weight, DataType format, Index width) {
  std::shared_ptr<WeightInfo>& info = state_of(weight).parameter.info;
  if (Eager<B> && (!info || info->format() != format || info->width() != width)) {
    info = std::make_shared<WeightInfo>(format, width);
  }
}

/// Null unless the tensor is whole rows of a table whose format and width are known.
template <Backend B>
const WeightInfo* table_info_of(const AnyTensor<B>& tensor) {
  const WeightInfo* const info = state_of(tensor).parameter.info.get();
  if (info == nullptr || info->width() < 1 || tensor.rank() != 2) return nullptr;
  return tensor.type() == storage_type(info->format(), tensor.size(0), info->width()) ? info : nullptr;
}

/// As `copy_to`, for a tensor that has elements. They are there when it returns.
template <Backend B>
void copy_to_host(const AnyTensor<B>& tensor, void* destination) {
  if constexpr (Queued<B>) {
    const AnyTensor<B> packed = tensor.contiguous();
    tensor.backend().copy_to_host(destination, state_of(packed).address, tensor.type().bytes());
  } else {
    tensor.copy_to(destination);
  }
}

/// `tensor` on another backend value. It shares the elements if that can use them where they are.
template <Eager From, Eager To>
AnyTensor<To> transfer(const AnyTensor<From>& tensor, const To& backend) {
  const TensorState& state = state_of(tensor);
  if constexpr (!Queued<From> && !Queued<To>) {
    return {state, backend};
  } else if constexpr (Queued<From> && Queued<To>) {
    // Memory is freed in its own queue's order, so another queue needs a copy.
    return tensor.backend() == backend ? tensor : transfer(transfer(tensor, Cpu{}), backend);
  } else {
    if (state.address == nullptr) return {state, backend};
    AnyTensor<To> moved = AnyTensor<To>::empty(tensor.type(), backend);
    state_of(moved).describe_as(state);
    state_of(moved).parameter.frozen = tensor.is_frozen();
    if constexpr (Queued<From>) {
      copy_to_host(tensor, state_of(moved).address);
    } else {
      const AnyTensor<From> packed = tensor.contiguous();
      backend.copy_from_host(state_of(moved).address, state_of(packed).address, tensor.type().bytes());
    }
    return moved;
  }
}

/// Updates are computed in float, and would cost a double its precision.
template <Backend B>
bool is_trainable(const AnyTensor<B>& parameter) {
  return is_floating(parameter.dtype()) && parameter.dtype() != DType::float64 && !parameter.is_frozen();
}

/// The address of an element of a tensor of any type.
inline std::byte* element_at(const TensorRef& tensor, Index position) {
  return tensor.data<std::byte>() + position * size_of(tensor.dtype);
}

/// The kernel's view of a contiguous tensor.
template <Backend B>
TensorRef ref_of(const AnyTensor<B>& tensor) {
  return {tensor.type(), state_of(tensor).address};
}

}  // namespace detail
}  // namespace jagrec
