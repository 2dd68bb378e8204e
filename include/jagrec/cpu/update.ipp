#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <map>
#include <numeric>
#include <span>
#include <variant>
#include <vector>

#include "jagrec/cpu/eigen.hpp"
#include "jagrec/cpu/occurrences.hpp"
#include "jagrec/cpu/simd/sets.hpp"
#include "jagrec/cpu/update_task.hpp"
#include "jagrec/ops/update.hpp"

namespace jagrec::detail {

float norm_of(const std::same_as<Cpu> auto& cpu, const TensorRef& tensor, Scratch& scratch) {
  const Index count = tensor.shape.numel();
  const std::span<float> sums = scratch.take<float>((count + elements_per_task - 1) / elements_per_task);
  cpu.parallel_for(count, elements_per_task, [&](Index begin, Index end, int /*worker*/) {
    sums[begin / elements_per_task] = ConstArrayMap(tensor.data<const float>() + begin, end - begin).square().sum();
  });
  return std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.0F));
}

/// For each update, the greatest norm among its bounding tensors. Throws if one is too great.
std::vector<float> checked_norms(const std::same_as<Cpu> auto& cpu, std::span<const ParameterUpdate> updates,
                                 Scratch& scratch) {
  std::map<const void*, float> known;  // The tables of a collection share one output gradient.
  std::vector<float> greatest(updates.size());
  for (std::size_t i = 0; i < updates.size(); ++i) {
    updates[i].for_each_bounding_tensor([&](const TensorRef& tensor) {
      const auto [entry, is_new] = known.try_emplace(tensor.address);
      if (is_new) entry->second = norm_of(cpu, tensor, scratch);
      check_gradient_bound(updates[i].name, entry->second);
      greatest[i] = std::max(greatest[i], entry->second);
    });
  }
  return greatest;
}

/// Fills in `uses`, which has room for all of the features' ids, as `contributions` has. Returns the sum of their
/// scales' magnitudes.
inline double list_uses(std::span<const FeatureGradient> features, Index rows, Uses& uses,
                        Contribution* contributions) {
  const auto shift = static_cast<int>(std::bit_width(uses.words.size()));
  if (shift + std::bit_width(static_cast<std::uint64_t>(rows)) > 64) {
    fail("Optimizer", "expected a table's rows times its ids in a step to be under 2^62, got ", rows, " and ",
         uses.size());
  }
  std::uint64_t* word = uses.words.data();
  Index last = -1;
  double scales = 0;
  for (const FeatureGradient& feature : features) {
    Contribution known{};
    feature.for_each_use(rows, [&](const IdUse& use) {
      const float scale = use.scale * feature.weight_of(use);
      if (use.gradient != known.gradient || scale != known.scale) contributions[++last] = known = {use.gradient, scale};
      *word++ = static_cast<std::uint64_t>(use.row) << shift | static_cast<std::uint64_t>(last);
      scales += std::abs(scale) * static_cast<double>(use.samples);
    });
  }
  uses = {{uses.words.data(), word}, contributions, shift};
  return scales;
}

/// The uses of each parameter's rows, sorted by row.
std::vector<Uses> sorted_uses(const std::same_as<Cpu> auto& cpu, std::span<const ParameterUpdate> updates,
                              Scratch& scratch) {
  const std::vector<float> norms = checked_norms(cpu, updates, scratch);
  TermReader reader(scratch);
  std::vector<FeatureGradient> features;
  std::vector<Index> first_features;
  std::vector<Index> starts{0};
  for (const ParameterUpdate& update : updates) {
    first_features.push_back(std::ssize(features));
    starts.push_back(starts.back());
    for (const SparseTerm<TensorRef>& term : update.sparse) {
      starts.back() += features.emplace_back(reader.read(term, update.weight.shape[1])).most_uses();
    }
  }
  const std::span<std::uint64_t> words = scratch.take<std::uint64_t>(starts.back());
  const std::span<std::uint64_t> spare = scratch.take<std::uint64_t>(starts.back());
  Contribution* const contributions = scratch.take<Contribution>(starts.back()).data();

  std::vector<Uses> sorted(updates.size());
  const Index grain = starts.back() < elements_per_task / 8 ? std::ssize(updates) : 1;
  cpu.parallel_for(std::ssize(updates), grain, [&](Index begin, Index end, int /*worker*/) {
    for (Index i = begin; i < end; ++i) {
      if (starts[i + 1] == starts[i]) continue;
      const Index rows = updates[i].weight.shape[0];
      Uses uses{words.subspan(starts[i], starts[i + 1] - starts[i])};
      const double scales = list_uses(std::span(features).subspan(first_features[i], updates[i].sparse.size()), rows,
                                      uses, contributions + starts[i]);
      if (updates[i].must_be_bounded) check_gradient_bound(updates[i].name, scales * norms[i]);
      sorted[i] = sort_by_row(uses, spare.subspan(starts[i], uses.size()), rows);
    }
  });
  return sorted;
}

template <std::same_as<Cpu> B>
double sparse_squared_norm(const B& cpu, const ParameterUpdate& update, Scratch& scratch) {
  const Uses uses = sorted_uses(cpu, std::span(&update, 1), scratch).front();
  const Index width = update.weight.shape[1];
  ArrayMap row(scratch.take<float>(width).data(), width);
  double total = 0;
  for (Index use = 0; use < uses.size();) {
    row.setZero();
    for (const Index own = uses.row(use); use < uses.size() && uses.row(use) == own; ++use)
      row += uses.contribution(use).scale * ConstArrayMap(uses.contribution(use).gradient, width);
    total += row.square().sum();
  }
  return total;
}

inline void add_update_tasks(const ParameterUpdate& update, const Uses& uses, std::vector<UpdateTask>& tasks) {
  const Index grain = std::max<Index>(grain_for(update.weight.shape.numel(1)), 1);
  const Index dense_rows = update.dense.present() && update.dense.bytes() > 0 ? row_count(update.weight.shape) : 0;
  for (Index row = 0; row < dense_rows; row += grain)
    tasks.push_back({&update, row, std::min(row + grain, dense_rows)});
  for (Index first = 0, end = 0; first < uses.size(); first = end) {
    // Prefetching starts afresh in each task, so these take more rows than dense ones. UseList bounds them.
    end = std::min(first + std::min(8 * grain, most_float_terms), uses.size());
    while (end < uses.size() && uses.row(end) == uses.row(end - 1)) ++end;
    tasks.push_back({.update = &update, .uses = uses.part(first, end - first)});
  }
}

/// A table's gradient is never stored; each of its rows is summed and applied at once.
template <std::same_as<Cpu> B>
void apply_updates(const B& cpu, std::span<const ParameterUpdate> updates, Scratch& scratch) {
  const std::vector<Uses> uses = sorted_uses(cpu, updates, scratch);
  std::vector<UpdateTask> tasks;
  Index widest = 0;
  for (std::size_t i = 0; i < updates.size(); ++i) {
    add_update_tasks(updates[i], uses[i], tasks);
    const TensorRef& weight = updates[i].weight;
    if (uses[i].size() > 0 || weight.dtype != DType::float32) widest = std::max(widest, weight.shape.numel(1));
  }
  const Index room = whole_lines(widest);
  float* const rows = scratch.take<float>(2 * room * cpu.threads()).data();
  double* const totals = scratch.take<double>(room * cpu.threads()).data();
  UseList* const lists = scratch.take<UseList>(cpu.threads()).data();

  const InstructionSet set = cpu.instruction_set();
  cpu.parallel_for(std::ssize(tasks), 1, [&](Index task, Index /*end*/, int worker) {
    float* const sum = rows + 2 * room * worker;
    const RowBuffers buffers{sum, sum + room, totals + room * worker, lists + worker};
    const auto run = [&]<class Rule>(const Rule& rule) {
      JAGREC_KERNEL_FOR(set, run_update_task<Rule>)(rule, tasks[task], buffers);
    };
    std::visit(run, tasks[task].update->rule);
  });
}

}  // namespace jagrec::detail
