#pragma once

#include <cstddef>
#include <functional>
#include <jagrec/sparse.hpp>
#include <span>
#include <vector>

#include "benchmarks/timing.hpp"
#include "benchmarks/workloads.hpp"

namespace benchmarks {

using Tables = jagrec::EmbeddingBagCollection<>;
using Outputs = std::vector<jagrec::AnyTensor<>>;
using Groups = std::vector<jagrec::KeyGroup>;

inline std::span<const std::byte> bytes_of(const jagrec::AnyTensor<>& tensor) {
  return {jagrec::detail::ref_of(tensor).data<const std::byte>(), static_cast<std::size_t>(tensor.type().bytes())};
}

/// What the next layer would do first: load each cache line.
inline void read(const void* output, Index bytes, const jagrec::Cpu& cpu) {
  constexpr Index line = 64;
  const auto* const first = static_cast<const volatile unsigned char*>(output);
  cpu.parallel_for(bytes, Index{256} << 10, [&](Index begin, Index end, int /*worker*/) {
    for (Index at = begin; at < end; at += line) [[maybe_unused]]
      const unsigned char byte = first[at];
  });
}

/// One way to do a workload. A turn picks one of its inputs.
struct Contender {
  std::function<void(Index turn)> run;
  /// What the last run wrote, which is read within its time.
  std::function<Outputs()> written = [] { return Outputs(); };
  /// The rest of its result, which is only compared.
  std::function<Outputs()> unread = [] { return Outputs(); };
  /// What comes before a run, and is not timed.
  std::function<void(Index turn)> prepare = [](Index /*turn*/) {};
  jagrec::Cpu reader{};

  double time(Index turn) const {
    prepare(turn);
    const double running = seconds([&] { run(turn); });
    const Outputs outputs = written();
    std::vector<std::span<const std::byte>> spans;
    for (const jagrec::AnyTensor<>& output : outputs) spans.push_back(bytes_of(output));
    return running + seconds([&] {
             for (const std::span<const std::byte> span : spans) read(span.data(), std::ssize(span), reader);
           });
  }
};

template <class T>
const T& at_turn(const std::vector<T>& inputs, Index turn) {
  return inputs[turn % std::ssize(inputs)];
}

template <class Tree>
Outputs leaves_of(const Tree& tree) {
  return jagrec::pytree::flatten(tree).leaves;
}

}  // namespace benchmarks
