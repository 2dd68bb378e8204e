#pragma once

#include <concepts>
#include <memory>
#include <vector>

#include "jagrec/core/dtype.hpp"

namespace jagrec {

/// A policy that says where tensors live and how ops run on them. Its values are small and cheap to copy.
/// `B::EagerBackend` is the backend that finally does the work: itself, unless it records a graph.
template <class B>
concept Backend = requires { typename B::EagerBackend; };

/// A backend whose tensors hold data and whose ops run when called. It also supplies a `kernel` overload for each op.
template <class B>
concept Eager = Backend<B> && std::same_as<B, typename B::EagerBackend> &&
                requires(const B& backend, void* to, const void* from, Index n) {
                  { backend.allocate(n) } -> std::same_as<std::shared_ptr<void>>;
                  backend.fill_zero(to, n);
                  backend.copy_rows(to, from, n, n, n);
                };

namespace detail {

/// Shares in what a captured graph uses.
using HeldMemory = std::vector<std::shared_ptr<const void>>;

/// An eager backend with memory of its own, whose calls queue work and return before it is done. Equal values share a
/// queue.
template <class B>
concept Queued = Eager<B> && std::equality_comparable<B> && requires(const B& backend, void* to, const void* from) {
  backend.synchronize();
  backend.wait_for(backend);
  backend.copy_from_host(to, from, Index{});
  backend.copy_to_host(to, from, Index{});
  device_scope(backend);
  select_device(backend);
};

}  // namespace detail
}  // namespace jagrec
