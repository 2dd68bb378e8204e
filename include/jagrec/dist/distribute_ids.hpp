#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/dist/bag_lists.hpp"
#include "jagrec/dist/staging.hpp"

namespace jagrec::detail {

/// Input distribution: sends each id of a batch to the shards that hold its row, and gives the ids that came here as
/// the batches that Routes describes. Each of their keys has the bags of one rank after another.
///
/// The operands are a jagged five without weights, and then a count of bad ids for each feature that keeps one.
class DistributeIds {
 public:
  static constexpr std::string_view name = "distribute_ids";

  struct Output {
    static constexpr Index sizes = 0;      // A row for each rank, with the columns of Size.
    static constexpr Index lists = 1;      // The three of BagListWriter, which are absent if no feature is listed.
    static constexpr Index positions = 4;  // Those of each Parcel.
    static constexpr Index sent = 5;       // Ids, for each route.
    static constexpr Index received = 6;   // Ids, for each rank and each route that ends here.
    static constexpr Index id_counts = 7;  // Of the batch if pooled, otherwise of each feature.
    /// Of each batch that came here.
    static constexpr Index values(Index batch) { return 8 + 2 * batch; }
    static constexpr Index offsets(Index batch) { return values(batch) + 1; }
    /// Unless pooled, the offsets of each feature's own bags. There is then one batch.
    static constexpr Index own_offsets(Index feature) { return values(1) + feature; }
  };

  /// What output distribution must know of another rank.
  struct Size {
    static constexpr Index returned = 0;  // The floats of the listed rows that it will return to this rank.
    /// The bags that it sent here for each key of a batch. For batch 0 those are its samples.
    static constexpr Index bags(Index batch) { return 1 + batch; }
  };

  struct Attributes {
    std::string module{};
    std::string path{};
    Keys keys{};
    std::vector<RoutedFeature> features{};
    bool is_pooled = true;
    int rank = 0;
    int ranks = 1;
    JAGREC_FIELDS(module, path, keys, features, is_pooled, rank, ranks)
  };

  explicit DistributeIds(Attributes attributes)
      : attributes_(std::move(attributes)), routes_(features(), attributes_.ranks) {}

  const Attributes& attributes() const { return attributes_; }
  const std::vector<RoutedFeature>& features() const { return attributes_.features; }
  const Routes& routes() const { return routes_; }

  void infer(const Signature& types) const {
    const Index feature_count = std::ssize(features());
    const Index batches = routes_.batch_count(attributes_.rank);
    types.expect_operands(JaggedSlot::count + std::ranges::count(features(), true, &RoutedFeature::counts_bad_ids));
    expect_jagged(types, attributes_.keys.size());
    expect_ids(types);
    const TensorType sized_by_data{DType::int64, {dynamic}};
    types.add_output({DType::int64, {attributes_.ranks, Size::bags(batches)}});
    if (routes_.listed_width() > 0) {
      types.add_kernel_sized_output({DType::int64, {dynamic, ListedBag::words}});
      types.add_kernel_sized_output(sized_by_data);
      types.add_kernel_sized_output(sized_by_data);
    } else {
      for (Index i = Output::lists; i < Output::positions; ++i) types.add_output({});
    }
    types.add_kernel_sized_output(sized_by_data);
    types.add_output({DType::int64, {routes_.size()}});
    types.add_output({DType::int64, {attributes_.ranks, std::ssize(routes_.to(attributes_.rank))}});
    types.add_output({DType::int64, {attributes_.is_pooled ? 1 : feature_count}});
    for (Index i = 0; i < 2 * batches; ++i) types.add_kernel_sized_output(sized_by_data);
    for (Index i = 0; !attributes_.is_pooled && i < feature_count; ++i) types.add_kernel_sized_output(sized_by_data);
  }

 private:
  Attributes attributes_;
  Routes routes_;
};

/// One call of DistributeIds, on the host. A rank sends each owner a header: how many ids follow, and the bags of each
/// key of each of the owner's batches. It then sends the lengths and the ids of one route after another.
class IdDistribution {
 public:
  IdDistribution(const DistributeIds& op, const KernelCall& call)
      : config_(op.attributes()),
        routes_(op.routes()),
        call_(call),
        communicator_(communicator_of(DistributeIds::name, call, config_.rank, config_.ranks)),
        batch_(config_.module, call.operands, config_.keys.size(), call.scratch) {}

  /// Returns how many bad ids each feature had.
  std::span<const Index> run() const {
    batch_.check();
    if (config_.is_pooled) batch_.expect_rectangular();
    const RoutedBatch routed(config_.module, config_.keys, config_.features, routes_, batch_, config_.is_pooled,
                             call_.scratch);
    const std::span<const Message> outgoing = make_room(routed.parcels());
    routed.fill(call_.scratch);
    describe_batch(routed.parcels());
    if (routes_.listed_width() > 0)
      BagListWriter(config_.features, routes_, batch_, routed.parcels(), call_.scratch).write(call_, Output::lists);

    const std::span<const Message> heard = take_messages([&](int /*rank*/) { return header_words(config_.rank); });
    communicator_.all_to_all(write_headers(routed), heard);
    const std::span<const Message> incoming = take_messages([&](int rank) { return words_after(heard[rank]); });
    communicator_.all_to_all(outgoing, incoming);
    unpack(heard, incoming);
    return routed.bad_ids();
  }

 private:
  using Output = DistributeIds::Output;
  using Size = DistributeIds::Size;

  static Index* words_of(const Message& message) { return static_cast<Index*>(message.data); }

  Index header_words(int owner) const { return 1 + routes_.batch_count(owner); }
  static Index& ids_in(const Message& header) { return words_of(header)[0]; }
  static Index& bags_in(const Message& header, Index batch) { return words_of(header)[1 + batch]; }

  /// The size of the message that follows a header to this rank.
  Index words_after(const Message& header) const {
    Index words = ids_in(header);
    for (Index batch = 0; batch < routes_.batch_count(config_.rank); ++batch)
      words += std::ssize(routes_.in_batch(config_.rank, batch)) * bags_in(header, batch);
    return words;
  }

  Index& size(int rank, Index column) const {
    const TensorRef& sizes = call_.outputs[Output::sizes];
    return sizes.data<Index>()[rank * sizes.shape[1] + column];
  }

  template <class T>
  std::span<T> to_owner(std::span<T> parcels, int owner) const {
    return parcels.subspan(routes_.first(owner), routes_.to(owner).size());
  }

  /// A message of `words(rank)` for each rank, end to end.
  template <class Words>
  std::span<const Message> take_messages(const Words& words) const {
    const std::span<Message> messages = call_.scratch.take<Message>(config_.ranks);
    Index total = 0;
    for (int rank = 0; rank < config_.ranks; ++rank) total += words(rank);
    Index* next = call_.scratch.take<Index>(total).data();
    for (int rank = 0; rank < config_.ranks; ++rank)
      messages[rank] = {std::exchange(next, next + words(rank)), words(rank) * Index{sizeof(Index)}};
    return messages;
  }

  /// Gives the parcels their memory. Their lengths and ids lie in the messages that it returns.
  std::span<const Message> make_room(std::span<Parcel> parcels) const {
    const std::span<const Message> messages = take_messages([&](int owner) {
      Index words = 0;
      for (const Parcel& parcel : to_owner(parcels, owner)) words += parcel.bag_count + parcel.id_count;
      return words;
    });
    Index ids = 0;
    Index listed_bags = 0;
    for (Index route = 0; route < routes_.size(); ++route) {
      ids += parcels[route].id_count;
      if (routes_[route].is_listed) listed_bags += parcels[route].bag_count;
    }
    Index* word = words_of(messages.front());
    auto* position = call_.allocate(Output::positions, {ids}).data<Index>();
    Index* bag = call_.scratch.take<Index>(listed_bags).data();
    for (Index route = 0; route < routes_.size(); ++route) {
      Parcel& parcel = parcels[route];
      parcel.lengths = std::exchange(word, word + parcel.bag_count);
      parcel.ids = std::exchange(word, word + parcel.id_count);
      parcel.positions = std::exchange(position, position + parcel.id_count);
      if (routes_[route].is_listed) parcel.bags = std::exchange(bag, bag + parcel.bag_count);
    }
    return messages;
  }

  /// Writes the outputs that tell of what this rank sends.
  void describe_batch(std::span<const Parcel> parcels) const {
    for (int rank = 0; rank < config_.ranks; ++rank) size(rank, Size::returned) = 0;
    for (Index route = 0; route < routes_.size(); ++route) {
      call_.outputs[Output::sent].data<Index>()[route] = parcels[route].id_count;
      const Shard& shard = routes_[route].shard;
      if (routes_[route].is_listed) size(shard.rank, Size::returned) += parcels[route].bag_count * shard.columns;
    }
    auto* const id_counts = call_.outputs[Output::id_counts].data<Index>();
    if (config_.is_pooled) id_counts[0] = batch_.value_count();
    for (Index i = 0; !config_.is_pooled && i < std::ssize(config_.features); ++i) {
      const Integers offsets = batch_.offsets(config_.features[i].key);
      const Index bags = batch_.bag_count(config_.features[i].key);
      auto* const restarted = call_.allocate(Output::own_offsets(i), {bags + 1}).data<Index>();
      for (Index bag = 0; bag <= bags; ++bag) restarted[bag] = offsets[bag] - offsets[0];
      id_counts[i] = restarted[bags];
    }
  }

  std::span<const Message> write_headers(const RoutedBatch& routed) const {
    const std::span<const Message> headers = take_messages([&](int owner) { return header_words(owner); });
    for (int owner = 0; owner < config_.ranks; ++owner) {
      const std::span<const Parcel> parcels = to_owner(routed.parcels(), owner);
      ids_in(headers[owner]) = 0;
      for (const Parcel& parcel : parcels) ids_in(headers[owner]) += parcel.id_count;
      bags_in(headers[owner], 0) = routed.samples();
      for (Index batch = 1; const Parcel& parcel : parcels.last(routes_.listed_to(owner).size()))
        bags_in(headers[owner], batch++) = parcel.bag_count;
    }
    return headers;
  }

  /// From an order by rank and then route, to one by route and then rank.
  void unpack(std::span<const Message> headers, std::span<const Message> messages) const {
    const std::span<const Index*> unread = call_.scratch.take<const Index*>(config_.ranks);
    std::ranges::transform(messages, unread.begin(), words_of);
    const Index routes = std::ssize(routes_.to(config_.rank));
    const std::span<std::span<const Index>> ids = call_.scratch.take<std::span<const Index>>(routes * config_.ranks);
    for (Index batch = 0, route = 0; batch < routes_.batch_count(config_.rank); ++batch) {
      const Index keys = std::ssize(routes_.in_batch(config_.rank, batch));
      Index bags = 0;
      for (int rank = 0; rank < config_.ranks; ++rank) {
        size(rank, Size::bags(batch)) = bags_in(headers[rank], batch);
        bags += bags_in(headers[rank], batch);
      }
      auto* offsets = call_.allocate(Output::offsets(batch), {keys * bags + 1}).data<Index>();
      *offsets = 0;
      for (Index key = 0; key < keys; ++key, ++route) {
        for (int rank = 0; rank < config_.ranks; ++rank) {
          const std::span<const Index> lengths(unread[rank], bags_in(headers[rank], batch));
          Index end = *offsets;
          const Index first = end;
          for (const Index length : lengths) *++offsets = end += length;
          call_.outputs[Output::received].data<Index>()[rank * routes + route] = end - first;
          const Index* const first_id = lengths.data() + lengths.size();
          unread[rank] = first_id + (end - first);
          ids[key * config_.ranks + rank] = {first_id, unread[rank]};
        }
      }
      auto* values = call_.allocate(Output::values(batch), {*offsets}).data<Index>();
      for (const std::span<const Index> run : ids.first(keys * config_.ranks))
        values = std::ranges::copy(run, values).out;
    }
  }

  const DistributeIds::Attributes& config_;
  const Routes& routes_;
  const KernelCall& call_;
  const Communicator& communicator_;
  JaggedView batch_;
};

/// As `host_ref` for each of a batch's slots, with one wait for them all.
template <Eager B>
std::array<TensorRef, JaggedSlot::count> batch_on_host([[maybe_unused]] const B& backend, const KernelCall& call) {
  std::array<TensorRef, JaggedSlot::count> slots;
  std::copy_n(call.operands.begin(), slots.size(), slots.begin());
  if constexpr (Queued<B>) {
    std::array<Index, JaggedSlot::count + 1> starts{};
    for (Index i = 0; i < JaggedSlot::count; ++i)
      starts[i + 1] = starts[i] + (slots[i].present() ? slots[i].shape.numel() : 0);  // No element is over a word.
    auto* const joined = call.scratch.take<Index>(starts.back(), backend);
    for (Index i = 0; i < JaggedSlot::count; ++i) {
      if (slots[i].present()) backend.copy_rows(joined + starts[i], slots[i].address, 1, slots[i].bytes(), 0);
    }
    const TensorRef copy = host_ref(backend, {{DType::int64, {starts.back()}}, joined}, call.scratch);
    for (Index i = 0; i < JaggedSlot::count; ++i) {
      if (slots[i].present()) slots[i].address = copy.data<Index>() + starts[i];
    }
  }
  return slots;
}

/// A GPU's ids go through the host, which in a pipeline happens a batch ahead.
template <Eager B>
void kernel(const DistributeIds& op, const B& backend, const KernelCall& call) {
  std::span<const Index> bad_ids;
  const std::array<TensorRef, JaggedSlot::count> batch = batch_on_host(backend, call);
  KernelCall outputs_only = call;
  outputs_only.operands = {};
  run_on_host(backend, outputs_only, [&](KernelCall on_host) {
    on_host.operands = batch;
    bad_ids = IdDistribution(op, on_host).run();
  });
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
