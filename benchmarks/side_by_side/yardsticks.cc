// What lookups are measured against: FBGEMM's kernels, and loops that do no more than the memory traffic.

#include <fbgemm/FbgemmEmbedding.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <stdexcept>
#include <utility>

#include "benchmarks/side_by_side/contenders.hpp"
#include "benchmarks/side_by_side/served.hpp"

namespace benchmarks {
namespace {

using jagrec::DataType;

/// Pools `bags` bags, of which the first starts at `ids`.
using TableKernel = std::function<bool(Index bags, const std::int64_t* ids, const Index* offsets, float* out)>;

template <class Element>
TableKernel for_table(const jagrec::AnyTensor<>& table, const auto& kernel) {
  const auto* const rows = reinterpret_cast<const Element*>(bytes_of(table).data());
  return [=, count = table.shape()[0]](Index bags, const std::int64_t* ids, const Index* offsets, float* out) {
    return kernel(bags, offsets[bags] - offsets[0], count, rows, ids, offsets, nullptr, out);
  };
}

TableKernel generate(const jagrec::EmbeddingBagConfig& config, const jagrec::AnyTensor<>& table, Index out_stride,
                     int prefetch) {
  const Index width = config.embedding_dim;
  const auto of_type = [&]<class Element>(Element /*tag*/) {
    return for_table<Element>(table, ::fbgemm::GenerateEmbeddingSpMDMWithStrides<Element, std::int64_t, Index>(
                                         width, false, false, prefetch, false, true, out_stride));
  };
  if (config.data_type == DataType::fp32) return of_type(float{});
  if (config.data_type == DataType::fp16) return of_type(std::uint16_t{});
  if (config.data_type == DataType::int8_fp32_scale) return of_type(std::uint8_t{});
  if (config.data_type != DataType::int4) throw std::invalid_argument("FBGEMM has no kernel for " + config.name);
  return for_table<std::uint8_t>(table, ::fbgemm::GenerateEmbeddingSpMDMNBitWithStrides<std::int64_t, Index>(
                                            4, width, false, false, prefetch, false, true, out_stride));
}

/// The kernels of all the tables, which write side by side in rows of `stride`.
struct TableKernels {
  std::vector<std::pair<TableKernel, Index>> of_table;  // With its first column.
  Index stride;

  TableKernels(const Tables& tables, Index out_stride, int prefetch) : stride(out_stride) {
    for (Index column = 0; const jagrec::EmbeddingBagConfig& table : tables.embedding_bag_configs()) {
      of_table.emplace_back(generate(table, tables.weight(table.name), stride, prefetch), column);
      column += table.embedding_dim;
    }
  }

  /// `out` is the row of the first of those samples.
  void pool(Index table, const std::int64_t* ids, const Index* offsets, Index samples, float* out) const {
    const auto& [kernel, column] = of_table[table];
    if (!kernel(samples, ids + *offsets, offsets, out + column)) throw std::out_of_range("an id");
  }
};

/// Threads take a piece of one table's bags at a time, from jagrec's pool, which wakes faster than OpenMP's. They
/// start on different tables, or with several `slices` on different samples.
Contender fbgemm_at(int prefetch, Index slices, const Tables& tables, const Batches& batches,
                    const jagrec::Tensor<float>& output, const Cpu& cpu) {
  const Index samples = output.size(0);
  const TableKernels kernels(tables, output.size(1), prefetch);
  const Index count = std::ssize(kernels.of_table);
  const Index piece = cpu.threads() > 1 ? std::min<Index>(samples, 256) : samples;
  const Index pieces = samples / slices / piece;  // Of one table in one slice.
  const Index tasks = slices * count * pieces;
  const auto run = [=, out = output.mutable_data()](Index turn) {
    const Ids& batch = at_turn(batches, turn);
    const std::int64_t* const ids = batch.values().data();
    const Index* const offsets = batch.offsets().data();
    cpu.parallel_for(tasks, std::max<Index>(tasks / 32, 1), [&](Index begin, Index end, int /*worker*/) {
      for (Index task = begin; task < end; ++task) {
        const Index table = task / pieces % count;
        const Index sample = (task / pieces / count * pieces + task % pieces) * piece;
        kernels.pool(table, ids, offsets + table * samples + sample, piece, out + sample * kernels.stride);
      }
    });
  };
  return {.run = run, .written = [output] { return Outputs{output}; }, .reader = cpu};
}

constexpr auto interact = [](const auto& dense, const auto& pooled) { return pairwise_interaction(dense, pooled); };

/// Each thread pools a tile of samples into a buffer of its own, and gives that to the interaction.
Contender fbgemm_in_tiles(int prefetch, Index tile, const Tables& tables, const Batches& batches,
                          const jagrec::Tensor<float>& dense, const Cpu& cpu) {
  using Floats = jagrec::Tensor<float>;
  const Index samples = dense.size(0);
  const TableKernels kernels(tables, std::ssize(tables.embedding_bag_configs()) * dense.size(1), prefetch);
  std::vector<std::pair<Floats, std::shared_ptr<Served<Floats>>>> workers;
  for (int worker = 0; worker < cpu.threads(); ++worker) {
    const Floats pooled = Floats::zeros({tile, kernels.stride});
    workers.emplace_back(pooled, serve<Floats>(interact, dense.rows(0, tile), pooled));
  }
  const Floats output = Floats::zeros({samples, pairwise_interaction(dense.rows(0, tile), workers[0].first).size(1)});
  const auto run = [=](Index turn) {
    const Ids& batch = at_turn(batches, turn);
    cpu.parallel_for(samples, tile, [&](Index begin, Index /*end*/, int worker) {
      const auto& [pooled, served] = workers[worker];
      const std::int64_t* const ids = batch.values().data();
      const Index* const offsets = batch.offsets().data() + begin;
      float* const out = pooled.mutable_data();
      for (Index table = 0; table < std::ssize(kernels.of_table); ++table)
        kernels.pool(table, ids, offsets + table * samples, tile, out);
      served->run(dense.rows(begin, tile), pooled);
      std::copy_n(served->result.data(), served->result.numel(), output.mutable_data() + begin * output.size(1));
    });
  };
  return {.run = run, .written = [output] { return Outputs{output}; }, .reader = cpu};
}

constexpr Index line = 64;
constexpr Index most_lookahead = 128;

/// The addresses of a batch's rows, by their bytes. Rows of one size go together, so that prefetching crosses tables.
using RowLists = std::map<Index, std::vector<const std::byte*>>;

RowLists list_rows(const Tables& tables, const Ids& batch) {
  RowLists lists;
  const Index* offsets = batch.offsets().data();
  for (const jagrec::EmbeddingBagConfig& table : tables.embedding_bag_configs()) {
    const std::span<const std::byte> rows = bytes_of(tables.weight(table.name));
    const Index bytes = std::ssize(rows) / table.num_embeddings;
    std::vector<const std::byte*>& list = lists[bytes];
    for (const std::int64_t id : std::span(batch.values().data() + offsets[0], offsets[batch.stride()] - offsets[0])) {
      list.push_back(&rows[id * bytes]);
    }
    offsets += batch.stride();
  }
  for (auto& [bytes, list] : lists) list.resize(list.size() + most_lookahead, list.empty() ? nullptr : list.back());
  return lists;
}

/// Loads a byte of each cache line of each row. `Locality` is __builtin_prefetch's.
template <int Lines, int Locality>
void touch(const std::byte* const* rows, Index count, Index bytes, Index lookahead) {
  const bool is_unaligned = bytes % line != 0;
  for (Index i = 0; i < count; ++i) {
    const std::byte* const ahead = rows[i + lookahead];
    const auto* const row = reinterpret_cast<const volatile unsigned char*>(rows[i]);
    if (lookahead > 0) {
#pragma GCC unroll 8
      for (int at = 0; at < Lines; ++at) __builtin_prefetch(ahead + at * line, 0, Locality);
      if (is_unaligned) __builtin_prefetch(ahead + bytes - 1, 0, Locality);
    }
#pragma GCC unroll 8
    for (int at = 0; at < Lines; ++at) [[maybe_unused]]
      const unsigned char byte = row[at * line];
    if (is_unaligned) [[maybe_unused]]
      const unsigned char byte = row[bytes - 1];
  }
}

template <int Locality>
Contender touch_at(Index lookahead, const std::shared_ptr<const std::vector<RowLists>>& lists, const Cpu& cpu) {
  constexpr std::array loops{touch<1, Locality>, touch<2, Locality>, touch<3, Locality>, touch<4, Locality>,
                             touch<5, Locality>, touch<6, Locality>, touch<7, Locality>, touch<8, Locality>};
  return {[=](Index turn) {
    for (const auto& list : at_turn(*lists, turn)) {
      const Index count = std::ssize(list.second) - most_lookahead;
      const auto loop = loops.at((list.first - 1) / line);
      cpu.parallel_for(count, std::max<Index>(count / 32, 128), [&](Index begin, Index end, int /*worker*/) {
        loop(list.second.data() + begin, end - begin, list.first, lookahead);
      });
    }
  }};
}

}  // namespace

std::vector<Contender> fbgemm(const Tables& tables, const Batches& batches, const Cpu& cpu) {
  const auto output = jagrec::Tensor<float>::zeros(tables(batches.front()).values().shape(),
                                                   tables.weight(tables.embedding_bag_configs()[0].name).backend());
  std::vector<Contender> settings;
  for (const int prefetch : {0, 4, 8, 16, 32, 64}) {
    settings.push_back(fbgemm_at(prefetch, 1, tables, batches, output, cpu));
    if (cpu.threads() > 1 && output.size(0) >= 1024)
      settings.push_back(fbgemm_at(prefetch, cpu.threads(), tables, batches, output, cpu));
  }
  return settings;
}

std::vector<Contender> fbgemm_and_interact(const Tables& tables, const Batches& batches,
                                           const jagrec::Tensor<float>& dense, const Cpu& cpu) {
  std::vector<Contender> settings;
  for (const Contender& lookup : fbgemm(tables, batches, cpu)) {
    const auto pooled = lookup.written().front().as<float>();
    const auto served = serve<jagrec::Tensor<float>>(interact, dense, pooled);
    const auto run = [=, own = to(dense, cpu)](Index turn) {
      lookup.run(turn);
      served->run(own, pooled);
    };
    settings.push_back({.run = run, .written = [served] { return Outputs{served->result}; }, .reader = cpu});
  }
  for (const Index tile : {32, 128}) {
    for (const int prefetch : {0, 8, 16})
      settings.push_back(fbgemm_in_tiles(prefetch, tile, tables, batches, dense, cpu));
  }
  return settings;
}

std::vector<Contender> touch_rows(const Tables& tables, const Batches& batches, const Cpu& cpu) {
  const auto lists = std::make_shared<std::vector<RowLists>>();
  for (const Ids& batch : batches) lists->push_back(list_rows(tables, batch));
  std::vector<Contender> settings{touch_at<3>(0, lists, cpu)};
  for (Index lookahead = 8; lookahead <= most_lookahead; lookahead *= 2) {
    settings.insert(settings.end(), {touch_at<2>(lookahead, lists, cpu), touch_at<3>(lookahead, lists, cpu)});
  }
  return settings;
}

std::vector<Contender> flat_copy(const std::vector<Matrices>& inputs, const Cpu& cpu) {
  const Matrices copies = jagrec::clone(inputs.front());
  std::vector<Contender> settings;
  // The C library chooses its stores by the size of a copy.
  for (const Index piece : {Index{128} << 10, Index{1} << 20, Index{8} << 20, Index{64} << 20}) {
    const auto run = [=](Index turn) {
      for (auto copy = copies.begin(); const jagrec::Tensor<float>& input : at_turn(inputs, turn)) {
        float* const to = copy++->mutable_data();
        cpu.parallel_for(input.numel(), piece / 4, [&](Index begin, Index end, int /*worker*/) {
          std::memcpy(to + begin, input.data() + begin, (end - begin) * 4);
        });
      }
    };
    settings.push_back({run, [copies] { return leaves_of(copies); }});
  }
  return settings;
}

}  // namespace benchmarks
