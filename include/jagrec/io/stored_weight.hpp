#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "jagrec/formats/torchrec_rows.hpp"
#include "jagrec/io/pieces.hpp"

namespace jagrec {

/// Where a table of bytes in a state dict has each row's scale and bias.
enum class RowLayout : std::uint8_t {
  jagrec,   ///< After the codes, as in jagrec's tables and FBGEMM's fused rows.
  torchrec  ///< Before the codes, and the row is padded, as in the modules of torchrec.quant.
};

namespace detail {

/// A tensor of a state dict, which gives its rows as a weight of the model stores them. Errors name the tensor.
class StoredWeight {
 public:
  /// For a weight of `dtype`, from elements of that type or another floating one.
  static StoredWeight of_elements(const std::string& name, const AnyTensor<Cpu>& stored, DType dtype) {
    if (can_overflow(stored.dtype(), dtype)) {
      const Index width = stored.shape().numel(1);
      read_rows(stored, 0, rows_of(stored.shape()), [&](Index first, Index count, const std::byte* bytes) {
        check_convertible(name, stored.dtype(), bytes, dtype, count * width, first * width);
      });
    }
    return {Kind::elements, stored, {dtype, stored.shape()}};
  }

  /// For a table, from a matrix of bytes in `layout`, or if none is given in the one that they are found to be in.
  static StoredWeight of_bytes(const std::string& name, const AnyTensor<Cpu>& stored, const WeightInfo& table,
                               std::optional<RowLayout> layout) {
    const TensorType type = storage_type(table.format(), stored.size(0), table.width());
    if (const WeightInfo* const known = table_info_of(stored)) {
      if (known->format() == table.format() && known->width() == table.width()) return {Kind::elements, stored, type};
      fail(name, "expected ", describe(table), ", got ", describe(*known));
    }
    if (!layout) layout = find_layout(name, stored, table);
    if (*layout == RowLayout::jagrec) {
      if (stored.type() != type) fail(name, "expected ", type, " for ", describe(table), ", got ", stored.type());
      return {Kind::elements, stored, type};
    }
    if (!torchrec_has(table.format()) || stored.size(1) < bytes_per_row(type)) reject_bytes(name, stored, table);
    return {Kind::torchrec_rows, stored, type, table.format(), table.width()};
  }

  /// For a quantized table, from the three tensors of TorchRec's `quant_state_dict_split_scale_bias`.
  static StoredWeight of_parts(const std::string& name, const AnyTensor<Cpu>& codes, const AnyTensor<Cpu>& scales,
                               const AnyTensor<Cpu>& biases, const WeightInfo& table) {
    const Index rows = codes.size(0);
    const TensorType of_codes{DType::uint8, {rows, number_bytes(table.format(), table.width())}};
    const TensorType of_scales{DType::float16, {rows, 1}};
    if (!is_quantized(table.format()) || !torchrec_has(table.format()) || codes.type() != of_codes ||
        scales.type() != of_scales || biases.type() != of_scales) {
      fail(name, "expected ", describe(table), ", got codes of ", codes.type(), ", scales of ", scales.type(),
           " and biases of ", biases.type());
    }
    StoredWeight weight(Kind::codes, codes, storage_type(table.format(), rows, table.width()));
    weight.scales_ = scales;
    weight.biases_ = biases;
    return weight;
  }

  /// Of what `read` gives.
  const TensorType& type() const { return type_; }

  /// The stored tensor, if it needs no conversion.
  const AnyTensor<Cpu>* as_is() const {
    return kind_ == Kind::elements && stored_.type() == type_ ? &stored_ : nullptr;
  }

  /// Writes `rows` of them, from `first_row` on, to host memory.
  void read(Index first_row, Index rows, std::byte* destination) const {
    const Index pitch = bytes_per_row(type_);
    const Index stored_pitch = bytes_per_row(stored_.type());
    read_rows(stored_, first_row, rows, [&](Index first, Index count, const std::byte* from) {
      std::byte* to = destination + (first - first_row) * pitch;
      if (kind_ == Kind::elements) return convert(stored_.dtype(), from, type_.dtype, to, count * type_.shape.numel(1));
      for (Index row = first; row < first + count; ++row, from += stored_pitch, to += pitch) {
        if (kind_ == Kind::torchrec_rows) {
          row_from_torchrec(format_, width_, from, to);
        } else {
          const ScaleAndBias affine{ref_of(scales_).data<Float16>()[row], ref_of(biases_).data<Float16>()[row]};
          store_scale_and_bias<Float16>(affine, std::copy_n(from, stored_pitch, to));
        }
      }
    });
  }

  /// All the rows, in a new tensor.
  AnyTensor<Cpu> copy() const {
    AnyTensor<Cpu> tensor = AnyTensor<Cpu>::empty(type_);
    read(0, rows_of(type_.shape), ref_of(tensor).data<std::byte>());
    return tensor;
  }

 private:
  enum class Kind : std::uint8_t { elements, torchrec_rows, codes };

  StoredWeight(Kind kind, AnyTensor<Cpu> stored, const TensorType& type, DataType format = {}, Index width = 0)
      : kind_(kind), stored_(std::move(stored)), type_(type), format_(format), width_(width) {}

  static std::string describe(const WeightInfo& table) {
    return text("rows of ", table.width(), " numbers in ", table.format());
  }

  static RowLayout find_layout(const std::string& name, const AnyTensor<Cpu>& stored, const WeightInfo& table) {
    const DataType format = table.format();
    const RowEvidence evidence(stored, table.width());
    const bool has_our_size = is_quantized(format) && stored.size(1) == row_bytes(format, table.width());
    const bool can_be_ours = has_our_size && evidence.allows_ours(format);
    const std::optional<DataType> their_format = evidence.torchrec_format(format);
    // Any bytes of the right size pass for floats, so only a quantized format speaks against ours.
    const bool can_be_theirs = their_format && (!can_be_ours || is_quantized(*their_format));
    const std::shared_ptr<WeightInfo>& info = state_of(stored).parameter.info;
    const bool is_written_by_jagrec = info && info->width() == WeightInfo::unknown_width;

    if (can_be_ours && (is_written_by_jagrec || !can_be_theirs)) return RowLayout::jagrec;
    if (can_be_theirs && evidence.is_all_zero()) return has_our_size ? RowLayout::jagrec : RowLayout::torchrec;
    if (can_be_theirs && their_format != format) {
      reject_bytes(name, stored, table,
                   text("looks like TorchRec's rows in ", *their_format, ", or rows of another width"));
    }
    if (can_be_theirs && !can_be_ours) {
      if (evidence.ends_in_padding(format))
        reject_bytes(name, stored, table, "looks like narrower rows and their padding");
      return RowLayout::torchrec;
    }
    if (!can_be_theirs && !has_our_size) reject_bytes(name, stored, table);
    // Both layouts are possible, or neither is.
    if (is_written_by_jagrec) return RowLayout::jagrec;
    if (!can_be_ours) reject_bytes(name, stored, table);
    if (stored.size(1) % torchrec_row_alignment != 0) return RowLayout::jagrec;  // By default TorchRec pads its rows.
    fail(name, "cannot tell whether each row of this ", stored.type(),
         " has its scale and bias first, as in TorchRec, or last, as in jagrec; set "
         "StateDictOptions::layout to torchrec or jagrec");
  }

  [[noreturn]] static void reject_bytes(const std::string& name, const AnyTensor<Cpu>& stored, const WeightInfo& table,
                                        const std::string& finding = "holds no such rows") {
    fail(name, "expected ", describe(table), ", got ", stored.type(), " that ", finding,
         "; give the table the data_type and embedding_dim that it was saved with, or if it has them, set "
         "StateDictOptions::layout to take the bytes unchecked");
  }

  Kind kind_;
  AnyTensor<Cpu> stored_;
  TensorType type_;
  DataType format_;
  Index width_;
  AnyTensor<Cpu> scales_;
  AnyTensor<Cpu> biases_;
};

}  // namespace detail
}  // namespace jagrec
