#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <iterator>
#include <map>
#include <span>
#include <vector>

#include "jagrec/cuda/elements.cuh"
#include "jagrec/cuda/threads.cuh"
#include "jagrec/ops/columns.hpp"

// A plan and its gradient are the same work: each column that is written is the sum of one source, of several or of
// none. A thread takes one piece of a row, of 16 bytes where it can, in each of a few rows.
namespace jagrec::detail {
namespace device {

/// Where some columns begin in a matrix, and the elements between its rows.
struct Columns {
  std::byte* first;
  Index stride;
};

/// A run of columns to write, by the threads from `start` on.
struct ColumnRun {
  Index start;
  Columns to;
  Columns from;      // Null if it has no source.
  int first_addend;  // Of its further sources, which are float, or -1.
  bool is_vectorised;
};

/// A further source of a run.
struct Addend {
  Columns from;
  bool is_last;
};

/// A regroup's output, and an element of its first row.
struct RunPlace {
  Index group;
  Index first;
};

struct ColumnLaunch {
  List<ColumnRun> runs;
  List<Addend> addends;
  Index pieces;  // In a row.
  Index rows;
  DType from_type;
  DType to_type;
  /// Only if a number could overflow: where each run goes.
  List<RunPlace> places;
  FaultReporter faults;
};

inline constexpr int rows_per_thread = 4;

__device__ inline const float4* vector_at(const Columns& columns, Index row, Index piece, Index bytes) {
  return reinterpret_cast<const float4*>(columns.first + row * columns.stride * bytes) + piece;
}

__device__ inline void move_vectors(const ColumnLaunch& launch, const ColumnRun& run, Index first_row, Index piece) {
  const Index bytes = size_of(launch.to_type);
  float4 vectors[rows_per_thread]{};
#pragma unroll
  for (int i = 0; i < rows_per_thread; ++i) {
    if (run.from.first != nullptr && first_row + i < launch.rows)
      vectors[i] = __ldg(vector_at(run.from, first_row + i, piece, bytes));
  }
  for (Index at = run.first_addend; at >= 0; at = launch.addends[at].is_last ? -1 : at + 1) {
#pragma unroll
    for (int i = 0; i < rows_per_thread; ++i) {
      if (first_row + i >= launch.rows) break;
      const float4 term = __ldg(vector_at(launch.addends[at].from, first_row + i, piece, bytes));
      vectors[i] = {vectors[i].x + term.x, vectors[i].y + term.y, vectors[i].z + term.z, vectors[i].w + term.w};
    }
  }
#pragma unroll
  for (int i = 0; i < rows_per_thread; ++i) {
    if (first_row + i < launch.rows)
      __stwb(const_cast<float4*>(vector_at(run.to, first_row + i, piece, bytes)), vectors[i]);
  }
}

__device__ inline void report_overflow(const ColumnLaunch& launch, Index row, Index piece) {
  const ColumnRun& run = item_at(piece, launch.runs);
  const RunPlace& place = launch.places[&run - launch.runs.items];
  const Index column = piece - run.start;
  const double value = load_double(run.from.first, row * run.from.stride + column, launch.from_type);
  launch.faults.report(row * launch.pieces + piece, Fault::overflow_in_group, place.group, launch.to_type,
                       std::bit_cast<Index>(value), place.first + row * run.to.stride + column);
}

__device__ inline void move_element(const ColumnLaunch& launch, const ColumnRun& run, Index row, Index column) {
  const Index to = row * run.to.stride + column;
  if (run.from.first == nullptr) return store_bits(run.to.first, to, size_of(launch.to_type), 0);
  const Index at_source = row * run.from.stride + column;
  if (overflows_at(run.from.first, at_source, launch.from_type, launch.to_type))
    report_overflow(launch, row, run.start + column);
  convert_element(run.from.first, at_source, launch.from_type, run.to.first, to, launch.to_type);
  for (Index at = run.first_addend; at >= 0; at = launch.addends[at].is_last ? -1 : at + 1) {
    const Columns& from = launch.addends[at].from;
    reinterpret_cast<float*>(run.to.first)[to] +=
        reinterpret_cast<const float*>(from.first)[row * from.stride + column];
  }
}

template <int Threads = block_threads>
__global__ void __launch_bounds__(Threads) columns_kernel(const __grid_constant__ ColumnLaunch launch) {
  const Index first_row = thread_number() / launch.pieces * rows_per_thread;
  const Index piece = thread_number() % launch.pieces;
  if (first_row >= launch.rows) return;
  const ColumnRun& run = item_at(piece, launch.runs);
  // A copy keeps the run in registers across the stores. The other path has none to spare.
  if (run.is_vectorised) return move_vectors(launch, ColumnRun(run), first_row, piece - run.start);
  for (Index row = first_row; row < first_row + rows_per_thread && row < launch.rows; ++row) {
    move_element(launch, run, row, piece - run.start);
  }
}

/// Lists the runs of one call, and launches them.
class ColumnWriter {
 public:
  /// `matrix` is any of the call's tensors. A plan along axis 0 moves whole rows, and so is one long row.
  ColumnWriter(const ColumnPlan& plan, const Shape& matrix, DType from_type, DType to_type)
      : depth_(plan.axis == 1 ? 1 : matrix[1]),
        launch_{.runs = {},
                .addends = {},
                .pieces = 0,
                .rows = plan.axis == 1 ? matrix[0] : 1,
                .from_type = from_type,
                .to_type = to_type,
                .places = {},
                .faults = {}},
        axis_(plan.axis) {}

  Columns columns(const TensorRef& matrix, Index first) const {
    const Index skipped = matrix.bytes() > 0 ? first * depth_ * size_of(matrix.dtype) : 0;
    return {matrix.data<std::byte>() + skipped, matrix.shape[axis_] * depth_};
  }

  void add(Columns to, Index width, std::span<const Columns> sources) {
    const Index bytes = size_of(launch_.to_type);
    const auto fits = [bytes](const Columns& at) {
      return is_aligned(at.first) && at.stride * bytes % vector_bytes == 0;
    };
    const bool is_vectorised = launch_.from_type == launch_.to_type && width * depth_ * bytes % vector_bytes == 0 &&
                               fits(to) && std::all_of(sources.begin(), sources.end(), fits);
    runs_.push_back({launch_.pieces, to, sources.empty() ? Columns{} : sources.front(),
                     sources.size() > 1 ? static_cast<int>(addends_.size()) : -1, is_vectorised});
    for (std::size_t i = 1; i < sources.size(); ++i) addends_.push_back({sources[i], i + 1 == sources.size()});
    launch_.pieces += is_vectorised ? width * depth_ * bytes / vector_bytes : width * depth_;
  }

  /// Lets a regroup, with a run for each block of its plan, name a number that overflows.
  void report_overflows(const Cuda& cuda, Scratch& scratch, const GatherColumns& regroup) {
    std::vector<RunPlace> places;
    for (const ColumnBlock& block : regroup.plan().blocks)
      places.push_back({block.output, block.output_column * depth_});
    launch_.places = upload(cuda, scratch, places);
    launch_.faults = fault_reporter(cuda, "regroup", regroup.group_names());
  }

  void write(const Cuda& cuda, Scratch& scratch) {
    launch_.runs = upload(cuda, scratch, runs_);
    launch_.addends = upload(cuda, scratch, addends_);
    launch(cuda, &columns_kernel<>, blocks_for(launch_.pieces * divide_up(launch_.rows, rows_per_thread)), launch_);
  }

 private:
  Index depth_;
  ColumnLaunch launch_;
  int axis_;
  std::vector<ColumnRun> runs_;
  std::vector<Addend> addends_;
};

/// The sources of each run of columns of each of a plan's inputs, by the run's first column. The runs are cut wherever
/// a block begins or ends, and a last one marks the input's end.
inline std::vector<std::map<Index, std::vector<Columns>>> invert(const ColumnPlan& plan, const ColumnWriter& writer,
                                                                 std::span<const TensorRef> gradients) {
  std::vector<std::map<Index, std::vector<Columns>>> inputs;
  inputs.reserve(plan.input_widths.size());
  for (const Index width : plan.input_widths) inputs.push_back({{0, {}}, {width, {}}});
  for (const ColumnBlock& block : plan.blocks) {
    inputs[block.input].try_emplace(block.input_column);
    inputs[block.input].try_emplace(block.input_column + block.width);
  }
  for (const ColumnBlock& block : plan.blocks) {
    if (!gradients[block.output].present()) continue;
    for (auto run = inputs[block.input].find(block.input_column); run->first < block.input_column + block.width;
         ++run) {
      run->second.push_back(
          writer.columns(gradients[block.output], block.output_column + run->first - block.input_column));
    }
  }
  return inputs;
}

}  // namespace device

inline void kernel(const GatherColumns& op, const Cuda& cuda, const KernelCall& call) {
  if (call.outputs.empty()) return;
  device::ColumnWriter writer(op.plan(), call.operands[0].shape, call.operands[0].dtype, call.outputs[0].dtype);
  for (const ColumnBlock& block : op.plan().blocks) {
    const device::Columns from = writer.columns(call.operands[block.input], block.input_column);
    writer.add(writer.columns(call.outputs[block.output], block.output_column), block.width, {&from, 1});
  }
  if (can_overflow(call.operands[0].dtype, call.outputs[0].dtype)) writer.report_overflows(cuda, call.scratch, op);
  writer.write(cuda, call.scratch);
}

inline void kernel(const ScatterColumns& op, const Cuda& cuda, const KernelCall& call) {
  device::ColumnWriter writer(op.plan, call.outputs[0].shape, DType::float32, DType::float32);
  for (Index input = 0; const auto& runs : device::invert(op.plan, writer, call.operands)) {
    for (auto run = runs.begin(), next = std::next(run); next != runs.end(); run = next++) {
      writer.add(writer.columns(call.outputs[input], run->first), next->first - run->first, run->second);
    }
    ++input;
  }
  writer.write(cuda, call.scratch);
}

}  // namespace jagrec::detail
