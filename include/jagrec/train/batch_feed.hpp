#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "jagrec/dist/communicator.hpp"
#include "jagrec/graph/leaf_traits.hpp"
#include "jagrec/io/treespec.hpp"

namespace jagrec {

/// Anything whose `next()` gives a std::optional batch, which is empty at the end of the data.
template <class T>
concept BatchSource = detail::is_instance<decltype(std::declval<T&>().next()), std::optional>;

namespace detail {

template <BatchSource Source>
using BatchOf = typename decltype(std::declval<Source&>().next())::value_type;

/// Reads sources. One that has ended is not asked again until every rank's has, and the caller has been told.
class BatchFeed {
 public:
  template <BatchSource Source>
  auto next(Source& source) {
    if (ended_ == &source) return decltype(source.next())();
    auto batch = source.next();
    ended_ = batch ? nullptr : &source;
    return batch;
  }

  void restart() { ended_ = nullptr; }

 private:
  const void* ended_ = nullptr;
};

/// The structure of a batch like this one that has no samples.
template <Eager B>
std::string describe_empty(const pytree::Flattened<B>& batch) {
  TreeMetadata empty{batch.spec};
  auto leaf = batch.leaves.begin();
  for_each_slot(batch.spec, {}, [&](const Path& path, const pytree::Spec& slot, const pytree::Spec& parent) {
    if (slot.type != tensor_type) return;
    const TensorState& state = state_of(*leaf++);
    const bool is_jagged = parent.type == jagged_type || parent.type == keyed_jagged_type;
    const std::string name = is_jagged ? parent.names[path.position] : "";
    const Index size = name == "offsets" || name == "stride_per_key_per_rank" ? 1 : 0;
    const Shape& shape = state.type.shape;
    empty.tensors.push_back(
        {state.type.dtype, shape.rank() > 0 ? shape.with_size(state.trace.batch_axis, size) : shape});
  });
  return write_json(to_attribute(empty));
}

/// The bytes of a batch's scalars, which are the same on every rank and not any sample's.
template <Eager B>
std::string scalars_of(const pytree::Flattened<B>& batch) {
  std::string bytes;
  for (const AnyTensor<B>& leaf : batch.leaves) {
    if (leaf.rank() > 0) continue;
    bytes.resize(bytes.size() + leaf.type().bytes());
    copy_to_host(leaf, bytes.data() + bytes.size() - leaf.type().bytes());
  }
  return bytes;
}

/// Collective. This rank's batch; or if its data has ended before another's, one of no samples, so that it still serves
/// its shards; or nothing if all have ended.
template <class Batch, Eager B>
std::optional<Batch> keep_in_step(const Communicator& communicator, std::optional<Batch> own, const B& backend) {
  if (communicator.size() == 1) return own;
  const std::vector<char> has_batch = communicator.all_gather(static_cast<char>(own.has_value()));
  const auto example = std::ranges::find(has_batch, 1);
  if (example == has_batch.end() || std::ranges::count(has_batch, 0) == 0) return own;

  const auto root = static_cast<int>(example - has_batch.begin());
  const bool is_root = own && communicator.rank() == root;
  const std::string description = communicator.broadcast(is_root ? describe_empty(pytree::flatten(*own)) : "", root);
  const std::string scalars = communicator.broadcast(is_root ? scalars_of(pytree::flatten(*own)) : "", root);
  if (own) return own;
  const auto empty = from_attribute<TreeMetadata>(parse_json(description));
  std::vector<AnyTensor<B>> leaves;
  std::size_t scalar = 0;
  for (const StoredType& type : empty.tensors) {
    const AnyTensor<Cpu> on_host = AnyTensor<Cpu>::empty({type.dtype, type.shape});
    const TensorRef leaf = ref_of(on_host);
    Cpu().fill_zero(leaf.address, leaf.bytes());
    if (leaf.shape.rank() == 0) scalar += scalars.copy(leaf.data<char>(), leaf.bytes(), scalar);
    leaves.push_back(transfer(on_host, backend));
  }
  return pytree::unflatten<Batch>(empty.spec, leaves);
}

}  // namespace detail
}  // namespace jagrec
