#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <functional>
#include <jagrec/dist/communicator.hpp>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace test {

/// Ranks that are threads of one process, which the sanitizers can follow.
class ThreadTransport : public jagrec::Transport {
 public:
  struct Channel {
    std::map<int, std::span<const jagrec::Message>> posted;
    int waiting = 0;
    int round = 0;
  };

  struct Job {
    int size = 0;
    std::mutex mutex{};
    std::condition_variable changed{};
    std::map<std::string, Channel> channels{};
    std::string failure{};
  };

  ThreadTransport(std::shared_ptr<Job> job, int rank, std::string channel)
      : job_(std::move(job)), rank_(rank), channel_(std::move(channel)) {}

  int rank() const override { return rank_; }
  int size() const override { return job_->size; }

  void all_to_all(std::span<const jagrec::Message> send, std::span<const jagrec::Message> receive) override {
    std::unique_lock lock(job_->mutex);
    Channel& channel = job_->channels[channel_];
    channel.posted[rank_] = send;
    meet(lock, channel);
    for (int peer = 0; peer < size(); ++peer) {
      const jagrec::Message& message = channel.posted[peer][rank_];
      if (message.bytes != receive[peer].bytes) {
        // At once, or the others would read this rank's messages after it has freed them.
        job_->failure = "the ranks are in different collectives";
        job_->changed.notify_all();
        throw std::logic_error(job_->failure);
      }
      if (message.bytes > 0) std::memcpy(receive[peer].data, message.data, message.bytes);
    }
    meet(lock, channel);
  }

  void all_reduce(std::span<float> numbers) override {
    const auto bytes = static_cast<jagrec::Index>(numbers.size_bytes());
    std::vector<std::vector<float>> parts(size(), std::vector<float>(numbers.size()));
    std::vector<jagrec::Message> receive;
    receive.reserve(parts.size());
    for (std::vector<float>& part : parts) receive.push_back({part.data(), bytes});
    all_to_all(std::vector<jagrec::Message>(size(), {numbers.data(), bytes}), receive);
    std::ranges::fill(numbers, 0.0F);
    for (const std::vector<float>& part : parts) std::ranges::transform(numbers, part, numbers.begin(), std::plus());
  }

  std::shared_ptr<Transport> duplicate() override {
    return std::make_shared<ThreadTransport>(job_, rank_, channel_ + '.' + std::to_string(duplicates_++));
  }

  void abort(std::string_view reason) noexcept override {
    const std::scoped_lock lock(job_->mutex);
    if (job_->failure.empty()) job_->failure = jagrec::detail::text("rank ", rank_, " failed: ", reason);
    job_->changed.notify_all();
  }

  void throw_if_job_failed() override {
    const std::scoped_lock lock(job_->mutex);
    if (!job_->failure.empty()) throw jagrec::Error(job_->failure);
  }

 private:
  void meet(std::unique_lock<std::mutex>& lock, Channel& channel) const {
    const int round = channel.round;
    if (++channel.waiting == size()) {
      channel.waiting = 0;
      ++channel.round;
      job_->changed.notify_all();
    }
    job_->changed.wait(lock, [&] { return channel.round != round || !job_->failure.empty(); });
    if (!job_->failure.empty()) throw jagrec::Error(job_->failure);
  }

  std::shared_ptr<Job> job_;
  int rank_;
  std::string channel_;
  int duplicates_ = 0;
};

/// Runs `body` as each rank of a job, and returns the message of what each threw, if anything.
inline std::vector<std::string> on_threads(int ranks, const std::function<void(const jagrec::Communicator&)>& body) {
  const auto job = std::make_shared<ThreadTransport::Job>(ranks);
  std::vector<std::string> errors(ranks);
  std::vector<std::thread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      const jagrec::Communicator world(std::make_shared<ThreadTransport>(job, rank, ""));
      try {
        body(world);
      } catch (const std::exception& error) {
        errors[rank] = error.what();
        world.abort(error.what());
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  return errors;
}

}  // namespace test
