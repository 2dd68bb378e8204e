#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/cpu/jagged_view.hpp"
#include "jagrec/dist/plan.hpp"
#include "jagrec/dist/staging.hpp"

namespace jagrec::detail {

/// A feature whose table is on other ranks.
struct RoutedFeature {
  Index key = 0;  // Among the batch's.
  std::string table{};
  Index rows = 0;
  BadIds bad_ids = BadIds::throw_error;
  bool counts_bad_ids = false;  // False for a feature that repeats an earlier one.
  bool is_row_wise = false;
  /// Whether its shards pool by sum, for the sender to divide by the length of the whole bag.
  bool needs_dividing = false;
  std::vector<Shard> shards{};
  Index output = 0;  // Where its rows go among the lookup's outputs.
  Index column = 0;
  JAGREC_FIELDS(key, table, rows, bad_ids, counts_bad_ids, is_row_wise, needs_dividing, shards, output, column)
};

/// One feature's way to one shard. Routes are numbered by rank, and within a rank by feature.
struct Route {
  Index feature;
  Shard shard;
};

inline std::vector<Route> list_routes(const std::vector<RoutedFeature>& features) {
  std::vector<Route> routes;
  for (Index feature = 0; feature < std::ssize(features); ++feature) {
    for (const Shard& shard : features[feature].shards) routes.push_back({feature, shard});
  }
  std::ranges::stable_sort(routes, {}, [](const Route& route) { return route.shard.rank; });
  return routes;
}

/// Input distribution: sends each id of a batch to the shards that hold its row, and gives the ids that came here as a
/// batch with a key for each of this rank's routes, and the samples of one rank after another. To an unpooled lookup,
/// all of a key's ids are one sample. Bad ids are dealt with here, where their samples are known.
///
/// The operands are a jagged five without weights, and then a count of bad ids for each feature that keeps one.
class DistributeIds {
 public:
  static constexpr std::string_view name = "distribute_ids";

  struct Output {
    static constexpr Index values = 0;
    static constexpr Index offsets = 1;
    static constexpr Index samples = 2;    // Of each rank.
    static constexpr Index positions = 3;  // Of each id sent: in the batch if pooled, otherwise within its key.
    static constexpr Index sent = 4;       // Ids, for each route.
    static constexpr Index received = 5;   // Ids, for each rank and each route that ends here.
    static constexpr Index id_counts = 6;  // Of the batch if pooled, otherwise of each feature.
    /// If pooled, for each of the lookup's outputs what to multiply it by, unless no feature there needs dividing.
    /// Otherwise, for each feature, the offsets of its bags.
    static constexpr Index rest = 7;
  };

  struct Attributes {
    std::string module{};
    std::string path{};
    Keys keys{};
    std::vector<RoutedFeature> features{};
    std::vector<Index> output_widths{};
    bool is_pooled = true;
    int rank = 0;
    int ranks = 1;
    JAGREC_FIELDS(module, path, keys, features, output_widths, is_pooled, rank, ranks)
  };

  explicit DistributeIds(Attributes attributes)
      : attributes_(std::move(attributes)),
        routes_(list_routes(features())),
        first_routes_(attributes_.ranks + 1),
        routes_of_(features().size()) {
    for (Index route = 0; route < std::ssize(routes_); ++route) {
      ++first_routes_[routes_[route].shard.rank + 1];
      routes_of_[routes_[route].feature].push_back(route);
    }
    std::partial_sum(first_routes_.begin(), first_routes_.end(), first_routes_.begin());
  }

  const Attributes& attributes() const { return attributes_; }
  const std::vector<RoutedFeature>& features() const { return attributes_.features; }
  const std::vector<Route>& routes() const { return routes_; }
  /// One for each of the feature's shards.
  const std::vector<Index>& routes_of(Index feature) const { return routes_of_[feature]; }
  Index first_route(int rank) const { return first_routes_[rank]; }
  Index route_count(int rank) const { return first_routes_[rank + 1] - first_routes_[rank]; }

  void infer(const Signature& types) const {
    const Index feature_count = std::ssize(features());
    types.expect_operands(JaggedSlot::count + std::ranges::count(features(), true, &RoutedFeature::counts_bad_ids));
    const Index samples = expect_jagged(types, attributes_.keys.size()).samples;
    expect_ids(types);
    const TensorType sized_by_data{DType::int64, {dynamic}};
    types.add_kernel_sized_output(sized_by_data);
    types.add_kernel_sized_output(sized_by_data);
    types.add_output({DType::int64, {attributes_.ranks}});
    types.add_kernel_sized_output(sized_by_data);
    types.add_output({DType::int64, {std::ssize(routes_)}});
    types.add_output({DType::int64, {attributes_.ranks, route_count(attributes_.rank)}});
    types.add_output({DType::int64, {attributes_.is_pooled ? 1 : feature_count}});
    for (Index i = 0; attributes_.is_pooled && i < std::ssize(attributes_.output_widths); ++i) {
      const bool is_scaled = std::ranges::any_of(
          features(), [i](const RoutedFeature& feature) { return feature.needs_dividing && feature.output == i; });
      types.add_output(is_scaled ? TensorType{DType::float32, {samples, attributes_.output_widths[i]}} : TensorType{});
    }
    for (Index i = 0; !attributes_.is_pooled && i < feature_count; ++i) types.add_kernel_sized_output(sized_by_data);
  }

 private:
  Attributes attributes_;
  std::vector<Route> routes_;
  std::vector<Index> first_routes_;
  std::vector<std::vector<Index>> routes_of_;
};

/// One call of DistributeIds, on the host. A rank's message is the lengths of the bags of each of its routes, and then
/// their ids, counted from each shard's first row.
class IdDistribution {
 public:
  IdDistribution(const DistributeIds& op, const KernelCall& call)
      : op_(op),
        config_(op.attributes()),
        call_(call),
        communicator_(communicator_of(DistributeIds::name, call, config_.rank, config_.ranks)),
        batch_(config_.module, call.operands, config_.keys.size(), call.scratch),
        bags_(config_.is_pooled ? batch_.stride() : 1),
        sent_(call.outputs[Output::sent].data<Index>(), op.routes().size()) {}

  /// Returns how many bad ids each feature had.
  std::span<const Index> run() const {
    batch_.check();
    const std::span<Index> lengths = zeros(std::ssize(sent_) * bags_);
    const std::span<const Index> bad_ids = measure(lengths);
    describe_batch();
    if (config_.is_pooled) write_scales(lengths);
    const std::span<Header> headers = call_.scratch.take<Header>(config_.ranks);
    const std::span<const Message> outgoing = pack(lengths, headers);

    const std::span<Header> heard = call_.scratch.take<Header>(config_.ranks);
    communicator_.all_to_all(one_each(headers), one_each(heard));
    const std::span<Message> incoming = call_.scratch.take<Message>(config_.ranks);
    Index words = 0;
    for (const Header& header : heard) words += word_count(config_.rank, header);
    Index* next = call_.scratch.take<Index>(words).data();
    for (int rank = 0; rank < config_.ranks; ++rank)
      incoming[rank] = take_message(next, word_count(config_.rank, heard[rank]));
    communicator_.all_to_all(outgoing, incoming);
    unpack(heard, incoming);
    return bad_ids;
  }

 private:
  using Output = DistributeIds::Output;

  struct Header {
    Index bags;  // For each route.
    Index ids;   // In all.
  };

  std::span<Index> zeros(Index count) const {
    const std::span<Index> numbers = call_.scratch.take<Index>(count);
    std::ranges::fill(numbers, 0);
    return numbers;
  }

  std::span<const Message> one_each(std::span<Header> headers) const {
    const std::span<Message> messages = call_.scratch.take<Message>(config_.ranks);
    for (int rank = 0; rank < config_.ranks; ++rank) messages[rank] = {&headers[rank], sizeof(Header)};
    return messages;
  }

  Index word_count(int owner, const Header& header) const { return op_.route_count(owner) * header.bags + header.ids; }

  static Message take_message(Index*& next, Index words) {
    return {std::exchange(next, next + words), words * Index{sizeof(Index)}};
  }

  /// Calls `visit(route, bag, position, row)` for each way that each of a feature's ids goes, and counts the bad ones.
  template <class Visit>
  Index for_each_sending(Index number, const Visit& visit) const {
    const RoutedFeature& feature = op_.features()[number];
    const std::vector<Index>& routes = op_.routes_of(number);
    const Index block = feature.shards.front().rows;
    const Integers offsets = batch_.offsets(feature.key);
    Index bad_ids = 0;
    for (Index bag = 0; bag < batch_.bag_count(feature.key); ++bag) {
      for (Index i = offsets[bag]; i < offsets[bag + 1]; ++i) {
        Index id = batch_.ids()[i];
        if (!is_row(id, feature.rows)) {
          if (feature.bad_ids == BadIds::throw_error) {
            reject_id(config_.module, config_.keys[feature.key], feature.table, id, feature.rows, bag,
                      batch_.is_deduplicated());
          }
          ++bad_ids;
          if (feature.bad_ids == BadIds::skip) continue;
          id = 0;
        }
        const Index sample = config_.is_pooled ? bag : 0;
        const Index position = config_.is_pooled ? i : i - offsets[0];
        if (feature.is_row_wise) {
          visit(routes[id / block], sample, position, id % block);
        } else {
          for (const Index route : routes) visit(route, sample, position, id);
        }
      }
    }
    return bad_ids;
  }

  /// Fills in the lengths of each route's bags, and what follows from them.
  std::span<const Index> measure(std::span<Index> lengths) const {
    const std::span<Index> bad_ids = call_.scratch.take<Index>(std::ssize(op_.features()));
    for (Index number = 0; number < std::ssize(bad_ids); ++number) {
      bad_ids[number] = for_each_sending(
          number, [&](Index route, Index bag, Index /*position*/, Index /*row*/) { ++lengths[route * bags_ + bag]; });
    }
    for (Index route = 0; route < std::ssize(sent_); ++route) {
      const std::span<const Index> own = lengths.subspan(route * bags_, bags_);
      sent_[route] = std::accumulate(own.begin(), own.end(), Index{0});
    }
    return bad_ids;
  }

  void write_scales(std::span<const Index> lengths) const {
    for (const TensorRef& scales : call_.outputs.subspan(Output::rest)) {
      if (scales.present()) std::fill_n(scales.data<float>(), scales.shape.numel(), 1.0F);
    }
    for (Index number = 0; number < std::ssize(op_.features()); ++number) {
      const RoutedFeature& feature = op_.features()[number];
      const TensorRef& scales = call_.outputs[Output::rest + feature.output];
      for (Index bag = 0; feature.needs_dividing && bag < bags_; ++bag) {
        Index length = 0;
        for (const Index route : op_.routes_of(number)) length += lengths[route * bags_ + bag];
        std::fill_n(scales.data<float>() + bag * scales.shape[1] + feature.column, feature.shards.front().columns,
                    1 / static_cast<float>(std::max<Index>(length, 1)));
      }
    }
  }

  void describe_batch() const {
    auto* const id_counts = call_.outputs[Output::id_counts].data<Index>();
    if (config_.is_pooled) id_counts[0] = batch_.value_count();
    for (Index i = 0; !config_.is_pooled && i < std::ssize(op_.features()); ++i) {
      const Integers offsets = batch_.offsets(op_.features()[i].key);
      const Index bags = batch_.bag_count(op_.features()[i].key);
      auto* const restarted = call_.allocate(Output::rest + i, {bags + 1}).data<Index>();
      for (Index bag = 0; bag <= bags; ++bag) restarted[bag] = offsets[bag] - offsets[0];
      id_counts[i] = restarted[bags];
    }
  }

  std::span<const Message> pack(std::span<const Index> lengths, std::span<Header> headers) const {
    const Index total = std::accumulate(sent_.begin(), sent_.end(), Index{0});
    Index* next = call_.scratch.take<Index>(std::ssize(lengths) + total).data();
    auto* next_position = call_.allocate(Output::positions, {total}).data<Index>();
    const std::span<Message> messages = call_.scratch.take<Message>(config_.ranks);
    const std::span<Index*> ids = call_.scratch.take<Index*>(std::ssize(sent_));
    const std::span<Index*> positions = call_.scratch.take<Index*>(std::ssize(sent_));
    for (int rank = 0; rank < config_.ranks; ++rank) {
      const Index first = op_.first_route(rank);
      Index* const first_id =
          std::ranges::copy(lengths.subspan(first * bags_, op_.route_count(rank) * bags_), next).out;
      Index count = 0;
      for (Index route = first; route < first + op_.route_count(rank); count += sent_[route++]) {
        ids[route] = first_id + count;
        positions[route] = std::exchange(next_position, next_position + sent_[route]);
      }
      headers[rank] = {bags_, count};
      messages[rank] = take_message(next, word_count(rank, headers[rank]));
    }
    for (Index number = 0; number < std::ssize(op_.features()); ++number) {
      for_each_sending(number, [&](Index route, Index /*bag*/, Index position, Index row) {
        *ids[route]++ = row;
        *positions[route]++ = position;
      });
    }
    return messages;
  }

  /// From an order by rank and then route, to one by route and then rank.
  void unpack(std::span<const Header> headers, std::span<const Message> messages) const {
    const Index routes = op_.route_count(config_.rank);
    const std::span<const Index*> ids = call_.scratch.take<const Index*>(config_.ranks);
    Header total{0, 0};
    for (int rank = 0; rank < config_.ranks; ++rank) {
      ids[rank] = static_cast<const Index*>(messages[rank].data) + routes * headers[rank].bags;
      call_.outputs[Output::samples].data<Index>()[rank] = headers[rank].bags;
      total = {total.bags + headers[rank].bags, total.ids + headers[rank].ids};
    }
    auto* const values = call_.allocate(Output::values, {total.ids}).data<Index>();
    auto* offsets = call_.allocate(Output::offsets, {routes * total.bags + 1}).data<Index>();
    *offsets = 0;
    for (Index route = 0; route < routes; ++route) {
      for (int rank = 0; rank < config_.ranks; ++rank) {
        const Index* const lengths = static_cast<const Index*>(messages[rank].data) + route * headers[rank].bags;
        const Index first = *offsets;
        for (Index bag = 0; bag < headers[rank].bags; ++bag, ++offsets) offsets[1] = offsets[0] + lengths[bag];
        const Index count = call_.outputs[Output::received].data<Index>()[rank * routes + route] = *offsets - first;
        std::copy_n(std::exchange(ids[rank], ids[rank] + count), count, values + first);
      }
    }
  }

  const DistributeIds& op_;
  const DistributeIds::Attributes& config_;
  const KernelCall& call_;
  const Communicator& communicator_;
  JaggedView batch_;
  Index bags_;  // For each route.
  std::span<Index> sent_;
};

/// A GPU's ids go through the host, which in a pipeline happens a batch ahead.
template <Eager B>
void kernel(const DistributeIds& op, const B& backend, const KernelCall& call) {
  std::span<const Index> bad_ids;
  run_on_host(backend, call, [&](const KernelCall& on_host) { bad_ids = IdDistribution(op, on_host).run(); });
  for (Index i = 0, operand = JaggedSlot::count; i < std::ssize(bad_ids); ++i) {
    if (!op.features()[i].counts_bad_ids) continue;
    const TensorRef& counter = call.operands[operand++];
    if (bad_ids[i] == 0) continue;
    const TensorRef count = host_ref(backend, counter, call.scratch);
    __atomic_fetch_add(count.data<Index>(), bad_ids[i], __ATOMIC_RELAXED);
    if constexpr (Queued<B>) backend.copy_from_host(counter.address, count.address, count.bytes());
  }
}

}  // namespace jagrec::detail
