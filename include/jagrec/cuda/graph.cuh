#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "jagrec/cuda/backend.cuh"
#include "jagrec/ops/jagged.hpp"
#include "jagrec/pytree/flatten.hpp"

namespace jagrec {
namespace detail {
enum class EmptyGraph : std::uint8_t { refused, allowed };
}

/// Work that is captured once, and then queued again with one call.
///
///     const CudaGraph step(cuda, [&] { loss = pipeline.step(inputs); });
///     copy_into(inputs, batch);
///     step.replay();
///
/// It holds the memory of the programs, pipelines and optimizers that the work ran, and their inputs. Keep any other
/// that the work used.
class CudaGraph {
 public:
  /// Calls `work`, and keeps what that queues on `cuda`, none of which runs now. Throws if `work` would allocate or
  /// wait, or queues nothing there, or `cuda` has the default stream.
  template <std::invocable Work>
  CudaGraph(Cuda cuda, const Work& work) : CudaGraph(std::move(cuda), work, detail::EmptyGraph::refused) {}

  template <std::invocable Work>
  CudaGraph(Cuda cuda, const Work& work, detail::EmptyGraph empty) : cuda_(std::move(cuda)) {
    using detail::device::check;
    if (cuda_.stream() == cudaStreamLegacy)
      detail::fail("CudaGraph", "cannot capture the default stream; use with_own_stream(cuda)");
    const auto scope = device_scope(cuda_);
    check(cudaStreamBeginCapture(cuda_.stream(), cudaStreamCaptureModeThreadLocal), "begin a capture");
    cudaGraph_t graph = nullptr;
    detail::device::Owned<cudaGraph_t, cudaGraphDestroy> owned;
    queue_of(cuda_)->memory_of_graph = &memory_;
    try {
      work();
      queue_of(cuda_)->memory_of_graph = nullptr;
    } catch (...) {
      queue_of(cuda_)->memory_of_graph = nullptr;
      if (cudaStreamEndCapture(cuda_.stream(), &graph) != cudaSuccess) static_cast<void>(cudaGetLastError());
      owned.reset(graph);
      throw;
    }
    check(cudaStreamEndCapture(cuda_.stream(), &graph), "end a capture");
    owned.reset(graph);
    std::size_t nodes = 0;
    check(cudaGraphGetNodes(graph, nullptr, &nodes), "inspect a graph");
    if (nodes == 0 && empty == detail::EmptyGraph::refused)
      detail::fail("CudaGraph",
                   "expected work on this backend, got none: work runs on the backend of its first tensor");
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph, 0), "instantiate a graph");
    executable_.reset(executable);
  }

  /// Queues the work on its backend's stream. It waits for no other stream.
  void replay() const {
    detail::on_stream(cuda_, "replay a graph", [&](cudaStream_t on) { return cudaGraphLaunch(executable_.get(), on); });
  }

 private:
  Cuda cuda_;
  detail::HeldMemory memory_;
  detail::device::Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

namespace detail {

/// Queues a copy of a tensor's elements to the start of `buffer`, which has room.
template <Eager B>
void copy_to_start(const AnyTensor<Cuda>& buffer, const AnyTensor<B>& tensor) {
  if (tensor.type().bytes() == 0) return;
  const Cuda& cuda = buffer.backend();
  const AnyTensor<B> packed = tensor.contiguous();
  if constexpr (Queued<B>) {
    cuda.wait_for(packed.backend());
    cuda.copy_rows(ref_of(buffer).address, ref_of(packed).address, 1, packed.type().bytes(), 0);
    packed.backend().wait_for(cuda);
  } else {
    cuda.copy_from_host(ref_of(buffer).address, ref_of(packed).address, packed.type().bytes());
  }
}

}  // namespace detail

/// Queues a copy of `batch`, from the host or the device, into the tensors of `inputs`, which a CudaGraph reads.
/// Throws, with nothing copied, unless it has their structure, keys and shapes. But a fixed jagged batch may have fewer
/// values: a graph takes their number from the offsets.
template <class Inputs, class Batch>
void copy_into(const Inputs& inputs, const Batch& batch) {
  const pytree::Flattened<Cuda> into = pytree::flatten(inputs);
  const auto from = pytree::flatten(batch);
  if (from.spec != into.spec) detail::fail("copy_into", "expected ", into.spec, ", got ", from.spec);
  std::size_t leaf = 0;
  detail::for_each_slot(
      into.spec, {.root = "batch"}, [&](const detail::Path& path, const auto& slot, const auto& parent) {
        if (slot.type != detail::tensor_type) return;
        const AnyTensor<Cuda>& buffer = into.leaves[leaf];
        const auto& tensor = from.leaves[leaf++];
        const bool is_jagged = parent.type == detail::jagged_type || parent.type == detail::keyed_jagged_type;
        const bool is_variable = std::ssize(parent.children) > detail::jagged_slot_names().size() &&
                                 parent.children[detail::jagged_slot_names().size()].type == detail::tensor_type;
        const bool has_capacity = is_jagged && !is_variable && path.position <= detail::JaggedSlot::weights;
        TensorType type = tensor.type();
        if (has_capacity && type.shape[0] <= buffer.size(0)) type.shape = type.shape.with_size(0, buffer.size(0));
        if (type != buffer.type() || tensor.is_deferred()) {
          detail::fail("copy_into", "at ", path.str(), ", expected ", has_capacity ? "at most " : "", buffer.type(),
                       ", got ", tensor.is_deferred() ? "a deferred " : "", tensor.type());
        }
        if (!buffer.is_contiguous() || buffer.is_deferred() || detail::state_of(buffer).read_only)
          detail::fail("copy_into", "at ", path.str(), ", expected inputs that are contiguous and can be written");
      });
  for (leaf = 0; leaf < into.leaves.size(); ++leaf) detail::copy_to_start(into.leaves[leaf], from.leaves[leaf]);
}

}  // namespace jagrec
