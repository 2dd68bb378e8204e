#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "jagrec/dist/communicator.hpp"
#include "jagrec/graph/kernel_call.hpp"

// What lets one collective kernel serve every backend. On the CPU none of it copies anything.
namespace jagrec::detail {

inline const Communicator& communicator_of(std::string_view op, const KernelCall& call, int rank, int ranks) {
  if (call.communicator == nullptr || call.communicator->rank() != rank || call.communicator->size() != ranks) {
    fail(op, "expected to run as rank ", rank, " of ", ranks, ": give the Workspace the sharding's communicator");
  }
  return *call.communicator;
}

/// A copy of a GPU's tensor in host scratch, for which it waits, or a CPU's tensor itself.
template <Eager B>
TensorRef host_ref([[maybe_unused]] const B& backend, const TensorRef& tensor, [[maybe_unused]] Scratch& scratch) {
  if constexpr (Queued<B>) {
    if (!tensor.present()) return tensor;
    const TensorRef copy{tensor, scratch.take<std::byte>(tensor.bytes()).data()};
    backend.copy_to_host(copy.address, tensor.address, tensor.bytes());
    return copy;
  }
  return tensor;
}

/// Runs `kernel(call)`, which is written for the host, on any backend's operands and outputs.
template <Eager B, class Kernel>
void run_on_host([[maybe_unused]] const B& backend, const KernelCall& call, const Kernel& kernel) {
  if constexpr (!Queued<B>) {
    kernel(call);
  } else {
    const auto allocate = [&](Index /*output*/, const TensorType& type) -> void* {
      return call.scratch.take<std::byte>(type.bytes()).data();
    };
    std::vector<TensorRef> operands;
    for (const TensorRef& operand : call.operands) operands.push_back(host_ref(backend, operand, call.scratch));
    std::vector<TensorRef> outputs(call.outputs.begin(), call.outputs.end());
    for (TensorRef& output : outputs) {
      if (output.present() && output.shape.numel() != dynamic) output.address = allocate(0, output);
    }
    kernel(KernelCall{operands, outputs, call.scratch, allocate, call.communicator});
    for (Index i = 0; i < std::ssize(outputs); ++i) {
      if (!outputs[i].present()) continue;
      if (call.outputs[i].shape.numel() == dynamic) call.allocate(i, outputs[i].shape);
      backend.copy_from_host(call.outputs[i].address, outputs[i].address, outputs[i].bytes());
    }
  }
}

/// An all-to-all of memory that is the backend's.
template <Eager B>
void all_to_all([[maybe_unused]] const B& backend, const Communicator& communicator, std::span<const Message> send,
                std::span<const Message> receive, [[maybe_unused]] Scratch& scratch) {
  if constexpr (!Queued<B>) {
    communicator.all_to_all(send, receive);
  } else if (const DeviceCollectives direct{communicator}; direct.exist()) {
    direct.all_to_all(send, receive, backend.stream());
  } else {
    std::vector<Message> outgoing;
    std::vector<Message> incoming;
    for (const auto& [data, bytes] : send) {
      outgoing.push_back({host_ref(backend, {{DType::uint8, {bytes}}, data}, scratch).address, bytes});
    }
    for (const Message& message : receive)
      incoming.push_back({scratch.take<std::byte>(message.bytes).data(), message.bytes});
    communicator.all_to_all(outgoing, incoming);
    for (std::size_t i = 0; i < incoming.size(); ++i)
      backend.copy_from_host(receive[i].data, incoming[i].data, incoming[i].bytes);
  }
}

/// Sums a contiguous tensor of floats over the ranks, in place.
template <Eager B>
void all_reduce([[maybe_unused]] const B& backend, const Communicator& communicator, const TensorRef& numbers) {
  const auto count = static_cast<std::size_t>(numbers.shape.numel());
  if constexpr (!Queued<B>) {
    communicator.all_reduce({numbers.data<float>(), count});
  } else if (const DeviceCollectives direct{communicator}; direct.exist()) {
    const auto scope = device_scope(backend);
    direct.all_reduce({numbers.data<float>(), count}, backend.stream());
  } else {
    Scratch scratch;
    const TensorRef copy = host_ref(backend, numbers, scratch);
    communicator.all_reduce({copy.data<float>(), count});
    backend.copy_from_host(numbers.address, copy.address, numbers.bytes());
  }
}

}  // namespace jagrec::detail
