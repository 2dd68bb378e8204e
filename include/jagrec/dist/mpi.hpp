#pragma once

// Ranks that are the processes of an mpirun. Only this header needs MPI.

#include <mpi.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/dist/communicator.hpp"
#include "jagrec/dist/mpi_job.hpp"

namespace jagrec {
namespace detail {

/// A channel is a tag, and not a communicator of MPI's, which every rank would have to free at once.
class MpiTransport : public Transport {
 public:
  MpiTransport(std::shared_ptr<MpiJob> job, int tag) : job_(std::move(job)), tag_(tag) {}
  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;

  /// Another rank may still be in its last call with the tag, but has posted its receives, which MPI fills in order.
  ~MpiTransport() override { job_->give_back_tag(tag_); }

  int rank() const override { return job_->rank(); }
  int size() const override { return job_->size(); }

  void all_to_all(std::span<const Message> send, std::span<const Message> receive) override {
    const Message& own = send[rank()];
    if (own.bytes > 0) std::memcpy(receive[rank()].data, own.data, own.bytes);
    job_->exchange(tag_, send, receive);
  }

  /// Each rank sums a slice, and sends it to the others. That moves as many bytes as a ring. Unlike MPI's own, it can
  /// be withdrawn, and its order does not depend on the network.
  void all_reduce(std::span<float> numbers) override {
    // So that the slices stay in cache between their arrival and their sum.
    const std::size_t most = size() * (std::size_t{1} << 18);
    for (std::size_t first = 0; first < numbers.size(); first += most) {
      sum_in_slices(numbers.subspan(first, std::min(most, numbers.size() - first)));
    }
  }

  std::shared_ptr<Transport> duplicate() override {
    int tag = rank() == 0 ? job_->take_tag() : 0;
    std::vector<Message> receive(size());
    receive[0] = {&tag, sizeof tag};
    job_->exchange(tag_, std::vector<Message>(size(), rank() == 0 ? receive[0] : Message{}), receive);
    return std::make_shared<MpiTransport>(job_, tag);
  }

  void abort(std::string_view reason) noexcept override { job_->abort(reason); }
  void set_rank_timeout(RankTimeout timeout) override { job_->set_timeout(timeout); }
  void throw_if_job_failed() override { job_->throw_if_failed(); }
  void agree_to_close() override { job_->agree_to_close(); }

 private:
  static void add(const float* terms, std::span<float> sums) {
    // A loop of a fixed length, over an array that aliases nothing, gets vectors at -O2.
    constexpr std::size_t run = 16;
    std::size_t first = 0;
    for (; first + run <= sums.size(); first += run) {
      float some[run];
      std::memcpy(some, terms + first, sizeof some);
      for (std::size_t i = 0; i < run; ++i) sums[first + i] += some[i];
    }
    for (; first < sums.size(); ++first) sums[first] += terms[first];
  }

  void sum_in_slices(std::span<float> numbers) {
    const auto slice_of = [&](int owner) {
      const std::size_t first = numbers.size() * owner / size();
      return numbers.subspan(first, numbers.size() * (owner + 1) / size() - first);
    };
    const auto message_of = [](std::span<float> slice) {
      return Message{slice.data(), static_cast<Index>(slice.size_bytes())};
    };
    const std::span<float> own = slice_of(rank());
    terms_.resize(std::max(terms_.size(), own.size() * size()));
    std::vector<Message> slices;
    std::vector<Message> terms;
    for (int peer = 0; peer < size(); ++peer) {
      slices.push_back(message_of(slice_of(peer)));
      terms.push_back(message_of(std::span(terms_).subspan(peer * own.size(), own.size())));
    }
    job_->exchange(tag_, slices, terms);
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank()) add(terms_.data() + peer * own.size(), own);
    }
    job_->exchange(tag_, std::vector<Message>(size(), message_of(own)), slices);
  }

  std::shared_ptr<MpiJob> job_;
  int tag_;
  std::vector<float> terms_;
};

}  // namespace detail

/// This process's part in an MPI job. It must outlive every use of `world()`.
///
///     const jagrec::MpiSession mpi;
///     const jagrec::Sharding sharding(model, mpi.world());
///
/// A rank that ends its session while others wait for it in a collective call makes that call throw.
class MpiSession {
 public:
  /// Collective over `ranks`. Initializes MPI unless the program has, which must then have asked for
  /// MPI_THREAD_SERIALIZED or more.
  explicit MpiSession(MPI_Comm ranks = MPI_COMM_WORLD)
      : owns_mpi_(initialize()),
        job_(std::make_shared<detail::MpiJob>(ranks)),
        world_(std::make_shared<detail::MpiTransport>(job_, 0)) {}

  MpiSession(const MpiSession&) = delete;
  MpiSession& operator=(const MpiSession&) = delete;

  /// Waits for the other ranks' sessions to end, and finalizes MPI if this one initialized it. If the job has failed,
  /// or an exception is passing through, it does neither: exit then, without another MPI call.
  ~MpiSession() {
    if (std::uncaught_exceptions() > exceptions_at_start_) job_->abort("an exception ended its MpiSession");
    world_ = {};
    if (!job_->leave() || !owns_mpi_) return;
    const std::scoped_lock lock(detail::mpi_mutex());
    MPI_Finalize();
  }

  const Communicator& world() const { return world_; }

 private:
  static bool initialize() {
    const std::scoped_lock lock(detail::mpi_mutex());
    int was_finalized = 0;
    detail::check_mpi(MPI_Finalized(&was_finalized), "MPI_Finalized");
    if (was_finalized != 0) detail::fail("MpiSession", "MPI has been finalized, and cannot start again");
    int was_initialized = 0;
    detail::check_mpi(MPI_Initialized(&was_initialized), "MPI_Initialized");
    int level = 0;
    detail::check_mpi(was_initialized != 0 ? MPI_Query_thread(&level)
                                           : MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level),
                      "MPI_Init_thread");
    if (level < MPI_THREAD_SERIALIZED) {
      detail::fail("MpiSession", "expected MPI_Init_thread with MPI_THREAD_SERIALIZED or more, got level ", level);
    }
    return was_initialized == 0;
  }

  int exceptions_at_start_ = std::uncaught_exceptions();
  bool owns_mpi_;
  std::shared_ptr<detail::MpiJob> job_;
  Communicator world_;
};

}  // namespace jagrec
