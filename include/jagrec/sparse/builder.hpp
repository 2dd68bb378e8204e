#pragma once

#include <algorithm>
#include <initializer_list>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/sparse/keyed_jagged_tensor.hpp"

namespace jagrec {

struct BuilderOptions {
  /// Whether every value comes with a weight.
  bool is_weighted = false;
};

/// Makes a KeyedJaggedTensor, which is key-major, from samples that arrive one at a time.
///
///     KeyedJaggedTensorBuilder<std::int64_t> builder({"user", "history"});
///     for (const Request& request : requests) {
///       builder.add("user", {request.user}).add("history", request.history).end_sample();
///     }
///     const auto batch = builder.build();
template <Element T>
class KeyedJaggedTensorBuilder {
 public:
  /// Throws if a key repeats.
  explicit KeyedJaggedTensorBuilder(Keys keys, const BuilderOptions& options = {})
      : keys_(std::move(keys)), is_weighted_(options.is_weighted), columns_(keys_.size()) {
    keys_.expect_unique(name, "keys");
  }

  /// Appends to a key's bag in the open sample. Throws, having added nothing, if the key is unknown or the weights are
  /// not as the options say.
  KeyedJaggedTensorBuilder& add(std::string_view key, std::span<const T> values, std::span<const float> weights = {}) {
    Column& column = columns_[keys_.index_of(key, name)];
    if (const std::size_t wanted = is_weighted_ ? values.size() : 0; weights.size() != wanted) {
      detail::fail(name, "key \"", key, "\": expected ", wanted, " weights, since is_weighted is ",
                   is_weighted_ ? "true" : "false", ", got ", weights.size());
    }
    column.values.insert(column.values.end(), values.begin(), values.end());
    column.weights.insert(column.weights.end(), weights.begin(), weights.end());
    has_open_sample_ = true;
    return *this;
  }

  KeyedJaggedTensorBuilder& add(std::string_view key, std::initializer_list<T> values,
                                std::initializer_list<float> weights = {}) {
    return add(key, std::span(values), std::span(weights));
  }

  KeyedJaggedTensorBuilder& add(std::string_view key, std::span<const T> values, std::initializer_list<float> weights) {
    return add(key, values, std::span(weights));
  }

  /// Closes the open sample. The keys that were given nothing have empty bags.
  void end_sample() {
    for (Column& column : columns_) column.ends.push_back(std::ssize(column.values));
    ++samples_;
    has_open_sample_ = false;
  }

  /// Forgets the open sample, such as a request that turned out to be bad.
  void discard_sample() {
    for (Column& column : columns_) {
      column.values.resize(column.ends.empty() ? 0 : column.ends.back());
      column.weights.resize(is_weighted_ ? column.values.size() : 0);
    }
    has_open_sample_ = false;
  }

  /// How many samples have been closed.
  Index sample_count() const { return samples_; }

  /// The batch of the closed samples. The builder is then empty, and keeps its memory for the next. Throws if a sample
  /// is open.
  KeyedJaggedTensor<T> build(const Cpu& backend = {}) {
    if (has_open_sample_) detail::fail(name, "expected end_sample or discard_sample before build, got an open sample");
    Index total = 0;
    for (const Column& column : columns_) total += std::ssize(column.values);
    detail::JaggedParts<T, Cpu> parts{.values = Tensor<T>::empty({total}, backend),
                                      .offsets = Tensor<Index>::empty({keys_.size() * samples_ + 1}, backend)};
    if (is_weighted_) parts.weights = Tensor<float>::empty({total}, backend);

    Index* offset = parts.offsets.wide().mutable_data();
    *offset = 0;
    for (Column& column : columns_) {
      const Index first = *offset;
      std::ranges::copy(column.values, parts.values.mutable_data() + first);
      if (parts.weights) std::ranges::copy(column.weights, parts.weights->mutable_data() + first);
      for (const Index end : column.ends) *++offset = first + end;
      column.ends.clear();
    }
    discard_sample();
    samples_ = 0;
    return detail::JaggedAccess::make<KeyedJaggedTensor<T>>(keys_, std::move(parts));
  }

 private:
  static constexpr std::string_view name = "KeyedJaggedTensorBuilder";

  /// One key's bags so far.
  struct Column {
    std::vector<T> values;
    std::vector<float> weights;
    std::vector<Index> ends;
  };

  Keys keys_;
  bool is_weighted_;
  std::vector<Column> columns_;
  Index samples_ = 0;
  bool has_open_sample_ = false;
};

}  // namespace jagrec
