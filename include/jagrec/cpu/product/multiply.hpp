#pragma once

// Chooses how to do one product, and shares it among the threads.

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>

#include "jagrec/cpu/product/in_bfloat16.hpp"
#include "jagrec/cpu/product/kernels.hpp"
#include "jagrec/graph/kernel_call.hpp"

namespace jagrec::detail {

constexpr Index count_pieces(Index size, Index piece) { return (size + piece - 1) / piece; }

inline bool may_skip_zeros(const Product& product) {
  return product.rows >= 64 && product.columns >= 128 && product.depth >= 64;
}

/// Whether that pays, as a sample of `a` says. It gives the same result as the dense product in float.
inline bool has_enough_zeros(const Product& product, InstructionSet set) {
  constexpr Index samples = 16;
  constexpr Index run = 16;
  // Listing takes as long as multiplying so many columns. Four floats are multiplied faster than they can be loaded.
  constexpr double listing_columns = 32;
  const double most_share = set == InstructionSet::avx2 ? 0.8 : set == InstructionSet::avx512 ? 0.7 : 0.4;
  const bool is_transposed = product.a.column_stride != 1;
  const MatrixView stored = is_transposed ? product.a.transposed() : product.a;
  const Index rows = is_transposed ? product.depth : product.rows;
  const Index columns = is_transposed ? product.rows : product.depth;
  Index others = 0;
  for (Index i = 0; i < samples; ++i) {
    const float* const first = stored.at(rows * i / samples, (columns - run) * (i * 7 % samples) / (samples - 1));
    others += run - std::count(first, first + run, 0.0F);
  }
  return static_cast<double>(others) / (samples * run) + listing_columns / static_cast<double>(product.columns) <
         most_share;
}

/// For a product whose rows are cut into several tasks: it packs `b` once for them all, a slab at a time.
class SlabProduct {
 public:
  SlabProduct(const Product& product, const Cpu& cpu, Scratch& scratch)
      : product_(product), cpu_(cpu), set_(cpu.instruction_set()) {
    const PackedBlocks largest{nullptr, std::min(product.columns, slab_columns), std::min(product.depth, slab_depth)};
    packed_ = scratch.take<float>(largest.padded_columns() * largest.depth).data();
    lists_ = scratch.take<ListedRows>(cpu.threads()).data();
    rooms_ = scratch.take<float>(product.packed_floats() * cpu.threads()).data();
  }

  void run(bool skips_zeros, Index part_rows) const {
    for (Index column = 0; column < product_.columns; column += slab_columns) {
      for (Index k = 0; k < product_.depth; k += slab_depth) {
        const Product slab = product_.part(0, column, product_.rows, slab_columns).depths(k, slab_depth);
        if (skips_zeros && pack(slab, /*for_lists=*/true)) {
          multiply_lists(slab);
        } else {
          pack(slab, /*for_lists=*/false);
          multiply_panels(slab, part_rows);
        }
      }
    }
  }

 private:
  // 4 MiB, which stays in L3.
  static constexpr Index slab_columns = 1024;
  static constexpr Index slab_depth = 1024;

  /// Returns false if it is for lists, and is not all finite.
  bool pack(const Product& slab, bool for_lists) const {
    const PackedBlocks packed{packed_, slab.columns, slab.depth};
    const Index across = count_pieces(slab.columns, Product::block_columns);
    std::atomic<bool> is_finite{true};
    cpu_.parallel_for(
        across * count_pieces(slab.depth, Product::block_depth), 1, [&](Index task, Index /*end*/, int /*worker*/) {
          const Index k = task / across * Product::block_depth;
          const Index column = task % across * Product::block_columns;
          const Product block = slab.part(0, column, slab.rows, Product::block_columns).depths(k, Product::block_depth);
          if (!for_lists) return JAGREC_KERNEL_FOR(set_, pack_block)(block, packed.at(k, column));
          if (!JAGREC_KERNEL_FOR(set_, pack_for_lists)(block, packed.at(k, column))) is_finite = false;
        });
    return is_finite;
  }

  void multiply_lists(const Product& slab) const {
    constexpr Index least_rows = 32;  // Which repay reading each part of a panel into L1.
    const Index tasks = count_pieces(count_pieces(slab.rows, ListedRows::most_rows), cpu_.threads()) * cpu_.threads();
    const Index rows = std::max(whole_lines(count_pieces(slab.rows, tasks)), least_rows);
    cpu_.parallel_for(slab.rows, rows, [&](Index begin, Index end, int worker) {
      JAGREC_KERNEL_FOR(set_, multiply_by_lists)(slab.part(begin, 0, end - begin, slab.columns),
                                                 {packed_, slab.columns, slab.depth}, lists_[worker]);
    });
  }

  void multiply_panels(const Product& slab, Index part_rows) const {
    const Index across = count_pieces(slab.columns, Product::block_columns);
    cpu_.parallel_for(count_pieces(slab.rows, part_rows) * across, 1, [&](Index task, Index /*end*/, int worker) {
      const Index column = task % across * Product::block_columns;
      const PackedBlocks packed{packed_, slab.columns, slab.depth, column};
      const Product part = slab.part(task / across * part_rows, column, part_rows, Product::block_columns);
      JAGREC_KERNEL_FOR(set_, multiply_by_panels)(part, rooms_ + worker * product_.packed_floats(), &packed);
    });
  }

  const Product& product_;
  const Cpu& cpu_;
  InstructionSet set_;
  float* packed_;
  // For each thread.
  ListedRows* lists_;
  float* rooms_;
};

inline void multiply(const Product& product, bool by_dots, const Cpu& cpu, Scratch& scratch) {
  // Rows without columns take no memory, so there may be any number.
  if (product.rows == 0 || product.columns == 0) return;
  const InstructionSet set = cpu.instruction_set();
  const auto finish = JAGREC_KERNEL_FOR(set, finish_product);
  if (product.depth == 0) {
    for (Index i = 0; i < product.rows * product.columns; ++i)
      product.c[i] = product.bias != nullptr ? product.bias[i % product.columns] : 0;
    return finish(product);
  }
  if (!by_dots && gains_from_bfloat16(product, cpu)) {
    multiply_in_bfloat16(product, packed_kernel(set, DType::bfloat16), cpu, scratch);
    return cpu.parallel_for(product.rows, grain_for(product.columns), [&](Index begin, Index end, int /*worker*/) {
      finish(product.part(begin, 0, end - begin, product.columns));
    });
  }
  // Its scratch is taken whatever the numbers, so that a warm workspace has it.
  std::optional<SlabProduct> slabs;
  if (!by_dots && may_skip_zeros(product)) slabs.emplace(product, cpu, scratch);
  const bool skips_zeros = slabs && has_enough_zeros(product, set);

  constexpr double multiplies_per_task = 1 << 20;
  const double work =
      static_cast<double>(std::max<Index>(product.rows, 8) * product.columns) * static_cast<double>(product.depth);
  const auto wanted = static_cast<Index>(std::clamp(work / multiplies_per_task, 1.0, 4.0 * (cpu.threads() - 1) + 1));
  const Index part_columns = by_dots ? 4 * count_pieces(product.columns, 4 * wanted) : Product::block_columns;
  const Index across = count_pieces(product.columns, part_columns);
  const Index part_rows =
      Product::block_rows * count_pieces(product.rows, Product::block_rows * count_pieces(wanted, across));
  // A small `b` is packed by each task, which is quicker than waiting for each other.
  constexpr Index least_shared_floats = Product::block_depth * Product::block_columns;
  const bool shares_b = part_rows < product.rows && product.depth * product.columns > least_shared_floats;
  if (slabs && (skips_zeros || shares_b)) return slabs->run(skips_zeros, part_rows);

  const Index room = by_dots ? 0 : product.packed_floats();
  float* const packed = scratch.take<float>(room * cpu.threads()).data();
  cpu.parallel_for(count_pieces(product.rows, part_rows) * across, 1, [&](Index task, Index /*end*/, int worker) {
    const Product part = product.part(task / across * part_rows, task % across * part_columns, part_rows, part_columns);
    if (by_dots) {
      JAGREC_KERNEL_FOR(set, multiply_by_dots)(part);
      finish(part);
    } else {
      JAGREC_KERNEL_FOR(set, multiply_by_panels)(part, packed + worker * room, nullptr);
    }
  });
}

}  // namespace jagrec::detail
