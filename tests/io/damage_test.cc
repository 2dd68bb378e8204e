#include <functional>
#include <map>

#include "tests/support/ranker.hpp"
#include "tests/support/safetensors.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// How many copies of the file, each with another bit flipped, `open` accepts. Each byte gets one flip, and over any
/// eight bytes each bit does.
int accepted_flips(const std::filesystem::path& path, const std::function<void()>& open) {
  const std::string whole = read_file(path);
  int accepted = 0;
  for (std::size_t byte = 0; byte < whole.size(); ++byte) {
    std::string damaged = whole;
    damaged[byte] = static_cast<char>(damaged[byte] ^ (1 << (byte % 8)));
    write_file(path, damaged);
    if (error_of(open) == "(nothing was thrown)") ++accepted;
  }
  write_file(path, whole);
  open();
  return accepted;
}

std::string with_second_half_zero(std::string bytes) {
  std::fill(bytes.begin() + std::ssize(bytes) / 2, bytes.end(), '\0');
  return bytes;
}

}  // namespace

TEST_CASE("checksums are those of the xxHash library, however the bytes are cut") {
  const std::map<std::size_t, std::string> recorded{
      {0, "ef46db3751d8e999"},  {1, "1f25c8d0bc1f4bb6"},  {4, "9bb64b7d66ee9fda"},  {15, "1b47cb8243cc8e32"},
      {31, "a2aa5f33cc4a6119"}, {32, "23c3c17ef790fd97"}, {77, "c4e0603b2473c094"}, {1000, "5f235fa033f1a3fb"}};
  for (const auto& [size, expected] : recorded) {
    std::string bytes;
    for (std::size_t i = 0; i < size; ++i) bytes += static_cast<char>(i * 7 + 3);
    for (const std::size_t piece : {1, 5, 32, 45, 1000}) {
      detail::Checksum sum;
      for (std::size_t done = 0; done < size; done += piece) sum.add(&bytes[done], Index(std::min(piece, size - done)));
      CHECK(sum.hex() == expected);
    }
  }
}

TEST_CASE("a flipped bit anywhere in a model file is an error") {
  const auto path = fresh_folder() / "model.safetensors";
  save(trace(Linear<>(3, 2), Tensor<float>::zeros({1, 3})), path);
  CHECK(accepted_flips(path, [&] { load(path); }) == 0);
  write_file(path, SafetensorsParts(read_file(path)).drop_checksums().bytes());
  CHECK(accepted_flips(path, [&] { load(path); }) > 0);
}

TEST_CASE("a model file that is half zeros names itself and the tensor, unless the check is skipped") {
  const auto path = fresh_folder() / "model.safetensors";
  const Ids ids = Ids::from_lengths({"t"}, {39'999}, {1});
  save(trace(EmbeddingBagCollection<>{{"t", 40'000, 4}}, ids), path);
  write_file(path, with_second_half_zero(read_file(path)));
  const char* const message = "model.safetensors: embedding_bags.t.weight: expected the checksum";
  CHECK_ERROR(message, load(path));
  CHECK_ERROR(message, load(path, {.copy_weights = true}));
  CHECK_ERROR(message, read_state_dict(path));
  CHECK(compile(load(path, {.verify_weights = false})).run<KeyedTensor<float>>(ids).values().to_vector() == Floats(4));
}

TEST_CASE("copied weights outlive the file's being overwritten or truncated") {
  const auto path = fresh_folder() / "model.safetensors";
  const Ids ids = Ids::from_lengths({"a"}, {1}, {1});
  save(trace(collection_t({"a"}), ids), path);
  const Program<> program = compile(load(path, {.copy_weights = true}));
  for (const std::string& contents : {std::string(read_file(path).size(), 'x'), std::string()}) {
    overwrite_file(path, contents);
    CHECK(program.run<KeyedTensor<float>>(ids).values().to_vector() == Floats{2, 20});
  }
}

TEST_CASE("a damaged checkpoint is refused, and both it and the model are left as they were") {
  const auto folder = fresh_folder();
  const Ids ids = Ids::from_lengths({"t"}, {1}, {1});
  const PooledSum<Cpu> model{{{"t", 4000, 4}}};
  TrainPipeline pipeline(model, Adagrad{});
  pipeline.step(ids);
  pipeline.save_checkpoint(folder, {{"step", 1}});
  CHECK(accepted_flips(folder / "checkpoint.json", [&] { pipeline.load_checkpoint(folder); }) == 0);

  pipeline.step(ids);
  const auto before = clone(model);
  const auto blocks = folder / "blocks-1-0.safetensors";
  const std::string whole = read_file(blocks);
  for (const std::string& damaged : {with_second_half_zero(whole), whole.substr(0, whole.size() - 1) + 'x'}) {
    write_file(blocks, damaged);
    CHECK_ERROR("blocks-1-0.safetensors: bags.embedding_bags.t.weight", pipeline.load_checkpoint(folder));
    CHECK(allclose(model, before, {0, 0}));
    CHECK(pipeline.optimizer().steps() == 2);
    CHECK((read_file(blocks) == damaged));
  }
}

TEST_CASE("a checkpoint that has lost its manifest is refused, and a first save that was killed is not") {
  const auto folder = fresh_folder();
  TrainPipeline pipeline(PooledSum<Cpu>{collection_t({"t"})}, Sgd{});
  pipeline.save_checkpoint(folder);
  std::filesystem::remove(folder / "checkpoint.json");
  CHECK(!pipeline.load_checkpoint(folder));
  for (int save = 0; save < 2; ++save) pipeline.save_checkpoint(folder);
  std::filesystem::remove(folder / "checkpoint.json");
  CHECK_ERROR("checkpoint.json: expected this file beside blocks-2-0.safetensors", pipeline.load_checkpoint(folder));
}

TEST_CASE("a second job is refused a checkpoint's folder until the first has ended, and may still read it") {
  const auto folder = fresh_folder() / "checkpoint";
  const PooledSum<Cpu> model{collection_t({"a"})};
  std::array<int, 2> claimed{};
  REQUIRE(pipe(claimed.data()) == 0);
  const pid_t first_job = fork();
  REQUIRE(first_job >= 0);
  if (first_job == 0) {
    alarm(60);
    TrainPipeline pipeline(model, Sgd{});
    error_of([&] { pipeline.save_checkpoint(folder, {{"job", 1}}); });
    close(claimed[1]);
    while (true) pause();
  }
  close(claimed[1]);
  char byte = 0;
  CHECK(read(claimed[0], &byte, 1) == 0);
  close(claimed[0]);

  TrainPipeline second(model, Sgd{});
  CHECK_ERROR("another job that is still running", second.load_checkpoint(folder, {.claim_folder = true}));
  CHECK_ERROR("another job that is still running", second.save_checkpoint(folder));
  CHECK(second.load_checkpoint(folder) == Dict<Index>{{"job", 1}});
  kill(first_job, SIGKILL);
  waitpid(first_job, nullptr, 0);
  CHECK(second.load_checkpoint(folder, {.claim_folder = true}).has_value());
  TrainPipeline(model, Sgd{}).save_checkpoint(folder, {{"job", 2}});  // One process is one job.
  CHECK(second.load_checkpoint(folder) == Dict<Index>{{"job", 2}});
}
