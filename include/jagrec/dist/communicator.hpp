#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstring>
#include <exception>
#include <limits>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "jagrec/core/dtype.hpp"
#include "jagrec/core/error.hpp"

namespace jagrec {

/// Memory that goes to one rank, or comes from it. It may be empty, or hold more than 2^31 bytes.
struct Message {
  void* data = nullptr;
  Index bytes = 0;
};

/// The longest that a rank waits for the others. Empty is for ever.
using RankTimeout = std::optional<std::chrono::duration<double>>;

/// Moves host memory among the ranks of a job. <jagrec/dist/mpi.hpp> has one; write another for another network. Every
/// rank makes the same calls in the same order, one thread at a time, and a call returns when its part is done.
class Transport {
 public:
  virtual ~Transport() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Sends `send[r]` to each rank r, itself included, and fills `receive[r]`, which has the size that r sends here.
  virtual void all_to_all(std::span<const Message> send, std::span<const Message> receive) = 0;

  /// Replaces each number with its sum over the ranks, the same on all of them.
  virtual void all_reduce(std::span<float> numbers) = 0;

  /// The same ranks, on a channel that another thread may use meanwhile.
  virtual std::shared_ptr<Transport> duplicate() = 0;

  /// Ends the job, from any thread of one rank. On every rank and every duplicate, calls that are waiting and all later
  /// ones throw an Error with this rank and the first such `reason`.
  virtual void abort(std::string_view reason) noexcept = 0;

  // A transport may leave out the rest.

  /// From now on a call of this rank, on any duplicate, that waits for longer than this ends the job as `abort` does.
  virtual void set_rank_timeout(RankTimeout /*timeout*/) {}

  /// Throws as the other calls do once the job has ended. Any thread may call it, and it does not wait. A rank that
  /// waits for NCCL polls it.
  virtual void throw_if_job_failed() {}

  /// Returns once every rank has called it, before they all close what they share. It should throw if another rank is
  /// in some other call instead, on any duplicate.
  virtual void agree_to_close() {
    // No other message has this size, so a transport that checks sizes sees a rank that is in another call.
    using Token = std::array<char, 13>;
    Token own{};
    std::vector<Token> heard(size());
    std::vector<Message> receive;
    receive.reserve(heard.size());
    for (Token& token : heard) receive.push_back({token.data(), sizeof token});
    all_to_all(std::vector<Message>(heard.size(), {own.data(), sizeof own}), receive);
  }
};

namespace detail {

/// As Transport, for a GPU's memory. A call only queues its work on `stream`, a cudaStream_t.
class DeviceTransport {
 public:
  virtual ~DeviceTransport() = default;
  virtual void all_to_all(std::span<const Message> send, std::span<const Message> receive, void* stream) = 0;
  virtual void all_reduce(std::span<float> numbers, void* stream) = 0;

  /// Notes, from any thread, that the job has failed, so that the destructor does not wait for the other ranks.
  virtual void abort() noexcept = 0;
};

struct DeviceCollectives;

}  // namespace detail

/// Bytes that one rank has handed to its transports.
struct Traffic {
  /// To other ranks, in all-to-alls.
  Index sent = 0;
  /// Summed in all-reduces. A ring sends 2(ranks − 1) / ranks times as many.
  Index reduced = 0;
};

/// The ranks of a job, as one of them sees it. `Communicator{}` is a job of one process. Copies are cheap and share
/// their channel. Calls that involve other ranks are collective: every rank makes them, in the same order.
class Communicator {
 public:
  Communicator() = default;

  /// A GPU's tensors travel through the host. See `with_nccl`.
  explicit Communicator(std::shared_ptr<Transport> host) : host_(std::move(host)), job_(std::make_shared<Job>()) {
    if (!host_) detail::fail("Communicator", "expected a transport, got a null pointer");
  }

  int rank() const { return host_ ? host_->rank() : 0; }
  int size() const { return host_ ? host_->size() : 1; }

  /// Null in a job of one process.
  const std::shared_ptr<Transport>& transport() const { return host_; }

  /// Of this communicator, its copies and its duplicates, so far.
  Traffic traffic() const { return job_ ? Traffic{job_->sent, job_->reduced} : Traffic{}; }

  /// Collective. A channel for another thread. It has no device transport, since two of those that are used at once can
  /// deadlock a GPU.
  Communicator duplicate() const {
    Communicator other = *this;
    if (host_) other.host_ = host_->duplicate();
    other.device_ = nullptr;
    return other;
  }

  /// From now on, if this rank waits for the others for longer than `timeout`, here or on a copy or a duplicate, the
  /// job ends as by `abort`. Allow for the longest work that one rank does alone. By default it waits for ever.
  void set_timeout(RankTimeout timeout) const {
    const double seconds = timeout ? timeout->count() : std::numeric_limits<double>::infinity();
    if (!(seconds > 0)) detail::fail("Communicator", "expected a timeout above 0 s, got ", seconds);
    if (!host_) return;
    job_->timeout_seconds = seconds;
    host_->set_rank_timeout(timeout);
  }

  /// Makes every rank's collective calls throw `reason`. The pipelines call it for any error in a step.
  void abort(std::string_view reason) const noexcept {
    if (size() > 1) host_->abort(reason);
    if (size() > 1 && device_) device_->abort();
  }

  /// Collective. As Transport's.
  void all_to_all(std::span<const Message> send, std::span<const Message> receive) const {
    check_and_count(send, receive);
    if (host_) return host_->all_to_all(send, receive);
    if (send[0].bytes > 0) std::memcpy(receive[0].data, send[0].data, send[0].bytes);
  }

  /// Collective. As Transport's.
  void all_reduce(std::span<float> numbers) const {
    if (size() == 1) return;
    job_->reduced += static_cast<Index>(numbers.size_bytes());
    host_->all_reduce(numbers);
  }

  /// Collective. Each rank's `value`, in order.
  template <class T>
    requires std::is_trivially_copyable_v<T> && (!std::is_same_v<T, bool>)
  std::vector<T> all_gather(T value) const {
    std::vector<T> values(size());
    std::vector<Message> receive;
    receive.reserve(size());
    for (T& place : values) receive.push_back({&place, sizeof value});
    all_to_all(std::vector<Message>(size(), {&value, sizeof value}), receive);
    return values;
  }

  /// Collective. The `bytes` of rank `root`.
  std::string broadcast(std::string bytes, int root) const {
    std::string received(all_gather(bytes.size()).at(root), '\0');
    std::vector<Message> receive(size());
    receive[root] = {received.data(), std::ssize(received)};
    all_to_all(std::vector<Message>(size(), {bytes.data(), rank() == root ? std::ssize(bytes) : 0}), receive);
    return received;
  }

  /// Collective. Returns when every rank has called it.
  void barrier() const { all_gather(char{}); }

 private:
  friend detail::DeviceCollectives;

  /// What copies and duplicates share.
  struct Job {
    std::atomic<Index> sent{0};
    std::atomic<Index> reduced{0};
    std::atomic<double> timeout_seconds{std::numeric_limits<double>::infinity()};
  };

  void check_and_count(std::span<const Message> send, std::span<const Message> receive) const {
    if (std::ssize(send) != size() || std::ssize(receive) != size() || send[rank()].bytes != receive[rank()].bytes) {
      detail::fail("all_to_all", "expected a message to and from each of ", size(), " ranks, equal for this one");
    }
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank()) job_->sent += send[peer].bytes;
    }
  }

  std::shared_ptr<Transport> host_;
  std::shared_ptr<detail::DeviceTransport> device_;
  std::shared_ptr<Job> job_;
};

namespace detail {

/// A communicator's collectives on a GPU's memory, which need it to have a device transport.
struct DeviceCollectives {
  const Communicator& ranks;

  static Communicator with(Communicator host, std::shared_ptr<DeviceTransport> device) {
    host.device_ = std::move(device);
    return host;
  }

  bool exist() const { return ranks.device_ != nullptr; }

  double timeout_seconds() const { return ranks.job_->timeout_seconds; }

  void all_to_all(std::span<const Message> send, std::span<const Message> receive, void* stream) const {
    ranks.check_and_count(send, receive);
    ranks.device_->all_to_all(send, receive, stream);
  }

  void all_reduce(std::span<float> numbers, void* stream) const {
    ranks.job_->reduced += static_cast<Index>(numbers.size_bytes());
    ranks.device_->all_reduce(numbers, stream);
  }
};

/// Collective. Every rank's numbers, one after another.
inline std::vector<Index> gather_from_all(const Communicator& communicator, std::vector<Index> own) {
  const std::vector<Index> counts = communicator.all_gather(Index{std::ssize(own)});
  std::vector<Index> all(std::accumulate(counts.begin(), counts.end(), Index{0}));
  std::vector<Message> receive;
  receive.reserve(counts.size());
  for (Index* next = all.data(); const Index count : counts) {
    receive.push_back({std::exchange(next, next + count), count * Index{sizeof(Index)}});
  }
  communicator.all_to_all(std::vector<Message>(counts.size(), {own.data(), std::ssize(own) * Index{sizeof(Index)}}),
                          receive);
  return all;
}

/// `action()`. If that throws, the other ranks are told, since they would otherwise wait for this one for ever.
template <class Action>
auto or_abort(const Communicator& communicator, const Action& action) {
  try {
    return action();
  } catch (const std::exception& error) {
    communicator.abort(error.what());
    throw;
  } catch (...) {
    communicator.abort("an exception that is not a std::exception");
    throw;
  }
}

}  // namespace detail
}  // namespace jagrec
