#pragma once

#include <array>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <utility>

#include "jagrec/runtime/program.hpp"

namespace jagrec {

struct PublishOptions {
  /// Whether to refuse a program that could not serve the requests that the first one did. If false, later programs
  /// are compared with this one.
  bool check_interface = true;
};

namespace detail {

/// Throws unless every request that `present` can serve, `next` can too.
JAGREC_INLINE void check_interface(const Graph& present, const Graph& next);

}  // namespace detail

/// A program that can be replaced while any number of threads run it. A request sees one program, with all of its
/// weights, from start to end.
///
///     LiveProgram live(compile(load(path), {.for_serving = true}));
///     live.run<Tensor<float>>(workspace, dense, ids);   // on any thread
///     live.publish(next_program);                       // if anything throws, the old one goes on serving
template <Eager B = Cpu>
class LiveProgram {
 public:
  explicit LiveProgram(Program<B> program) : interface_(program.graph()) {
    exchange(std::make_shared<const Program<B>>(std::move(program)));
  }

  /// The program that is serving. Keep it to make several runs on one version.
  std::shared_ptr<const Program<B>> current() const {
    const std::scoped_lock lock(mutex_);
    return current_;
  }

  /// As Program's. A workspace serves one version after another.
  template <class Result, class... Arguments>
  Result run(Arguments&&... arguments) const {
    return for_this_thread()->template run<Result>(std::forward<Arguments>(arguments)...);
  }

  Dict<AnyValue<B>> run(const Dict<AnyValue<B>>& inputs) const { return for_this_thread()->run(inputs); }

  Dict<AnyValue<B>> run(Workspace<B>& workspace, const Dict<AnyValue<B>>& inputs) const {
    return for_this_thread()->run(workspace, inputs);
  }

  void run(Workspace<B>& workspace, std::span<const AnyValue<B>> inputs, std::span<AnyValue<B>> outputs) const {
    for_this_thread()->run(workspace, inputs, outputs);
  }

  /// Serves later requests with `program`, and returns the one before it. That is freed by whoever lets go of it last,
  /// so keep it for a moment if no request should pay for unmapping its weights. Throws, with nothing changed, if the
  /// new one takes or gives other types than the first, allows fewer sizes or ids, or needs a key that the first
  /// was not traced with.
  std::shared_ptr<const Program<B>> publish(Program<B> program, const PublishOptions& options = {}) {
    auto next = std::make_shared<const Program<B>>(std::move(program));
    const std::scoped_lock publishing(interface_mutex_);
    if (options.check_interface) {
      detail::check_interface(interface_, next->graph());
    } else {
      interface_ = next->graph();
    }
    return exchange(std::move(next));
  }

 private:
  using Pointer = std::shared_ptr<const Program<B>>;

  /// A share in the program, with a lock and a count of its own, so that threads seldom write to the same memory.
  struct Stripe {
    std::mutex mutex;
    Pointer program;
    std::array<char, 128> padding;
  };

  struct Share {
    Pointer program;
    std::array<char, 128> padding{};
  };

  static constexpr std::size_t stripe_count = 31;

  Pointer for_this_thread() const {
    Stripe& stripe = stripes_[std::hash<std::thread::id>()(std::this_thread::get_id()) % stripe_count];
    const std::scoped_lock lock(stripe.mutex);
    return stripe.program;
  }

  /// It holds every lock at once, so that no request gets the old program after another has got the new.
  Pointer exchange(Pointer next) {
    std::array<Pointer, stripe_count> shares;
    for (Pointer& share : shares) share = Pointer(std::make_shared<const Share>(Share{next}), next.get());
    const std::scoped_lock lock(mutex_);
    std::array<std::unique_lock<std::mutex>, stripe_count> locks;
    for (std::size_t i = 0; i < stripe_count; ++i) locks[i] = std::unique_lock(stripes_[i].mutex);
    for (std::size_t i = 0; i < stripe_count; ++i) stripes_[i].program.swap(shares[i]);
    return std::exchange(current_, std::move(next));
  }

  std::mutex interface_mutex_;
  Graph interface_;  // What requests are known to fit. It is not the latest graph, so that a swap can be undone.
  mutable std::mutex mutex_;  // Held only to copy the pointer. std::atomic<std::shared_ptr> locks too.
  Pointer current_;
  mutable std::array<Stripe, stripe_count> stripes_{};
};

}  // namespace jagrec

#ifndef JAGREC_SEPARATE_COMPILATION
#include "jagrec/runtime/live_program.ipp"
#endif
