#pragma once

#include <memory>
#include <mutex>
#include <span>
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
///     LiveProgram live(compile(load(path)));
///     live.run<Tensor<float>>(workspace, dense, ids);   // on any thread
///     live.publish(compile(load(path)));                // if anything throws, the old one goes on serving
template <Eager B = Cpu>
class LiveProgram {
 public:
  explicit LiveProgram(Program<B> program)
      : interface_(program.graph()), current_(std::make_shared<const Program<B>>(std::move(program))) {}

  /// The program that is serving. Keep it to make several runs on one version.
  std::shared_ptr<const Program<B>> current() const {
    const std::scoped_lock lock(mutex_);
    return current_;
  }

  /// As Program's. A workspace serves one version after another.
  template <class Result, class... Arguments>
  Result run(Arguments&&... arguments) const {
    return current()->template run<Result>(std::forward<Arguments>(arguments)...);
  }

  Dict<AnyValue<B>> run(const Dict<AnyValue<B>>& inputs) const { return current()->run(inputs); }

  Dict<AnyValue<B>> run(Workspace<B>& workspace, const Dict<AnyValue<B>>& inputs) const {
    return current()->run(workspace, inputs);
  }

  void run(Workspace<B>& workspace, std::span<const AnyValue<B>> inputs, std::span<AnyValue<B>> outputs) const {
    current()->run(workspace, inputs, outputs);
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
    const std::scoped_lock lock(mutex_);
    return std::exchange(current_, std::move(next));
  }

 private:
  std::mutex interface_mutex_;
  Graph interface_;  // What requests are known to fit. It is not the latest graph, so that a swap can be undone.
  mutable std::mutex mutex_;  // Held only to copy the pointer. std::atomic<std::shared_ptr> locks too.
  std::shared_ptr<const Program<B>> current_;
};

}  // namespace jagrec

#ifndef JAGREC_SEPARATE_COMPILATION
#include "jagrec/runtime/live_program.ipp"
#endif
