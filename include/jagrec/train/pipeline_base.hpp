#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "jagrec/dist/sharding.hpp"
#include "jagrec/graph/trace.hpp"
#include "jagrec/io/folder_claim.hpp"
#include "jagrec/train/batch_feed.hpp"
#include "jagrec/train/hoist.hpp"
#include "jagrec/train/map_training.hpp"
#include "jagrec/train/sum_gradients.hpp"
#include "jagrec/train/training_state.hpp"

namespace jagrec {

template <Eager B = Cpu>
struct PipelineOptions {
  /// This rank's share of the model. Without it, the model is trained whole, in this process.
  std::optional<Sharding<B>> sharding{};
  /// Add those of your own ops.
  GradientRules<B> rules = builtin_gradient_rules<B>();
};

struct CheckpointOptions {
  /// For a job that will save to the folder that it resumes from. It claims the folder now, as its first save would, so
  /// that it is refused at its start if another job has it.
  bool claim_folder = false;
  /// Lets a table have more rows than the checkpoint has for it. The extra rows keep their values, and start with no
  /// optimizer state.
  bool grow_tables = false;
};

namespace detail {

/// The same elements under another backend value. The caller orders their uses, and keeps the original until the last.
template <Eager B>
AnyTensor<B> lent_to(const B& backend, const AnyTensor<B>& tensor) {
  return Queued<B> ? AnyTensor<B>(state_of(tensor), backend) : tensor;
}

/// One trace of a model, ready to run.
template <Eager B>
struct Stages {
  /// Checks a batch, and runs what was hoisted. Its result is the argument of `compute`.
  Program<B> input;
  Exported<B> compute;
  TableBlocks blocks;
  Explanation explanation;
  /// Null unless an id map admits ids.
  std::shared_ptr<const MapStage<B>> maps;
  /// From `compute`, when first needed.
  std::optional<Differentiated<B>> training{};
  std::optional<Program<B>> evaluation{};
};

/// What the pipelines share: a model, its optimizer, and the part of a step that needs the latest weights.
template <class Model>
class PipelineBase {
 protected:
  using B = BackendOf<Model>;

 public:
  const Model& model() const { return model_; }
  const Optimizer<B>& optimizer() const { return optimizer_; }

  /// Collective. As the Optimizer's, from the batch whose result is returned next. Throws if the ranks' rates differ.
  void set_learning_rate(float rate) { set_learning_rate(rate, rate); }
  void set_learning_rate(float dense, float tables) {
    or_abort(communicator_, [&] {
      optimizer_.set_learning_rate(dense, tables);
      const std::hash<float> hash;
      expect_agreement(communicator_, combine_hashes(hash(dense), hash(tables)), "the same learning rates");
    });
  }

  /// In evaluation mode a batch only runs forward. A pipeline starts in training mode.
  void train(bool is_training = true) { is_training_ = is_training; }
  void eval() { train(false); }
  bool is_training() const { return is_training_; }

  /// Collective. Writes the weights, the optimizer's state and `position`, such as `{{"epoch", 2}, {"batch", 500}}`, to
  /// a folder that all ranks see. Each writes its own shards. The checkpoint that was there stays until this one is
  /// whole. From then on, other processes are refused the folder until this pipeline ends or saves to another.
  void save_checkpoint(const std::filesystem::path& folder, const Dict<Index>& position = {}) {
    on_checkpoint("save_checkpoint", folder, [&](TrainingState<B>& state) {
      if (communicator_.rank() == 0) folder_last_saved_ = claim_folder(folder);
      state.save(folder, position);
    });
  }

  /// Collective. Restores what `save_checkpoint` wrote, under any sharding or none, and returns its position; or
  /// nothing if the folder has no checkpoint. Throws, with nothing changed, if it is damaged or is of another model
  /// or optimizer.
  std::optional<Dict<Index>> load_checkpoint(const std::filesystem::path& folder,
                                             const CheckpointOptions& options = {}) {
    std::optional<Dict<Index>> position;
    on_checkpoint("load_checkpoint", folder, [&](TrainingState<B>& state) {
      if (options.claim_folder && communicator_.rank() == 0) folder_resumed_ = claim_folder(folder);
      position = state.load(folder, options.grow_tables);
      maps_.follow_state();
    });
    return position;
  }

 protected:
  template <class... Batch>
  using ResultOf = std::remove_cvref_t<std::invoke_result_t<const Model&, const Rebound<Batch, B>&...>>;
  using Carried = std::vector<AnyTensor<B>>;

  PipelineBase(Model model, Optimizer<B> optimizer, PipelineOptions<B> options)
      : model_(std::move(model)),
        optimizer_(std::move(optimizer)),
        sharding_(std::move(options.sharding)),
        rules_(std::move(options.rules)),
        communicator_(sharding_ ? sharding_->communicator() : Communicator()),
        workspace_(communicator_),
        raw_ids_workspace_(communicator_) {
    const Dict<AnyTensor<B>> weights = state_dict(model_);
    if (weights.size() > 0) backend_ = local(weights.values().front()).tensor.backend();
    or_abort(communicator_,
             [&] { maps_ = MapTraining<B>(model_, [&](const AnyTensor<B>& tensor) { return local(tensor); }); });
    if (!sharding_) return;
    ShardingAccess::add_rules(*sharding_, rules_);
    or_abort(communicator_, [&] { expect_whole_rows(); });
  }

  const Communicator& communicator() const { return communicator_; }

  /// That of the weights.
  const B& backend() const { return backend_; }

  bool is_capturable() const { return optimizer_.options_.capturable; }

  /// Whether a batch has run. Until then, a bad one must not fix the structure of the rest.
  bool has_run() const { return has_run_; }

  /// Collective, on `channel`. The input stage will run on `input_backend`, and has nodes only if there is a list of
  /// what to `leave_alone`.
  std::shared_ptr<Stages<B>> make_stages(const Exported<B>& traced, const Communicator& channel, const B& input_backend,
                                         const std::vector<std::string>* leave_alone = nullptr) const {
    if (leave_alone != nullptr) check_names_in(traced.graph(), *leave_alone);
    const Exported<B> own = sharding_ ? ShardingAccess::apply(*sharding_, traced, channel) : traced;
    std::vector<bool> moved(own.graph().nodes().size());
    Explanation explanation;
    if (leave_alone != nullptr) {
      const Hoisting<B> hoisting(own, *leave_alone);
      moved = hoisting.moved();
      explanation = hoisting.explanation();
    }
    const SplitModel<B> split = split_model(own, moved);
    Rewrite<B> input(split.input);
    for (auto& parameter : input.parameters()) parameter.tensor = lent_to(input_backend, parameter.tensor);
    TableBlocks blocks;
    for (const auto& [path, tensor] : traced.parameters()) {
      const TablePlacement* const placement = local(tensor).placement;
      if (placement == nullptr) continue;
      const Shard shard = placement->shard_of(communicator_.rank());
      const Index width = placement->table.embedding_dim;
      blocks[path] = {shard.first_row * width + shard.first_column, width};
    }
    const auto local_weight = [&](const AnyTensor<B>& tensor) { return local(tensor); };
    return std::make_shared<Stages<B>>(Program<B>(std::move(input).finish()), split.compute, std::move(blocks),
                                       std::move(explanation),
                                       maps_.make_stage(traced, split.compute, local_weight, communicator_.rank()));
  }

  /// The program that `compute` will run in the present mode.
  const Graph& prepare_compute(Stages<B>& stages) const {
    if (is_training_)
      return (stages.training ? *stages.training
                              : stages.training.emplace(with_ports_of(stages.input.graph(), stages.compute), rules_))
          .graph();
    return (stages.evaluation ? *stages.evaluation : stages.evaluation.emplace(compile(stages.compute))).graph();
  }

  /// Collective. Forward, and in training mode backward and the update.
  template <class Result>
  Result compute(Stages<B>& stages, const Carried& carried) {
    prepare_compute(stages);
    Result result = is_training_ ? admit_and_train<Result>(stages, carried) : evaluate<Result>(stages, carried);
    has_run_ = true;
    return result;
  }

 private:
  /// Where a run on these is queued.
  const B& backend_of(const Carried& carried) const { return carried.empty() ? backend_ : carried.front().backend(); }

  template <class Result>
  Result evaluate(const Stages<B>& stages, const Carried& carried) {
    Result result = clone(stages.evaluation->template run<Result>(workspace_, carried));
    if constexpr (Queued<B>) {
      if (is_capturable()) spare_next_step(backend_of(carried));
    }
    return result;
  }

  template <class Result>
  Result admit_and_train(const Stages<B>& stages, const Carried& carried) {
    [[maybe_unused]] Index waits = 0;
    if constexpr (Queued<B>) waits = wait_count(backend_of(carried));
    const auto train = [&] {
      Result result = train_on<Result>(stages, carried);
      // A step that waits anyway throws its own errors. Otherwise the next one's wait would, and that batch be lost.
      if constexpr (Queued<B>) {
        if (is_capturable() && (stages.maps || wait_count(backend_of(carried)) != waits))
          backend_of(carried).synchronize();
      }
      return result;
    };
    if (!stages.maps) return train();
    try {
      const auto raw_ids = stages.maps->raw_ids.template run<Carried>(raw_ids_workspace_, carried);
      maps_.admit(*stages.maps, raw_ids, optimizer_.steps() + 1, optimizer_.state_, communicator_);
      Result result = train();
      maps_.finish_step();
      return result;
    } catch (...) {
      maps_.undo_step();
      throw;
    }
  }

  template <class Result>
  Result train_on(const Stages<B>& stages, const Carried& carried) {
    WorkspaceAccess::executor(workspace_).set_training_step(optimizer_.steps_, optimizer_.steps_on_device(backend_));
    const ResultAndGradients<Result, B> outcome =
        stages.training->template run<Result>(workspace_, InputLeaves<B>{carried});
    const Tensor<float, B> loss = pytree::flatten(outcome.result).leaves.front().template as<float>();
    check_loss(loss.backend(), ref_of(loss));
    bool is_captured = false;
    if constexpr (Queued<B>) is_captured = is_being_captured(loss.backend());
    // Each replay writes the workspace's own.
    Result result = is_captured ? outcome.result : clone(outcome.result);
    if (communicator_.size() == 1) {
      optimizer_.step(outcome.gradients);
    } else {
      // A rank that holds nothing to train still counts the step.
      optimizer_.apply(GradientSum<B>::over_ranks(communicator_, outcome.gradients, stages.blocks), stages.blocks,
                       communicator_);
    }
    return result;
  }

  LocalWeight<B> local(const AnyTensor<B>& tensor) const {
    return sharding_ ? ShardingAccess::local(*sharding_, tensor) : LocalWeight<B>{tensor};
  }

  void expect_whole_rows() const {
    if (!std::holds_alternative<RowWiseAdagrad>(optimizer_.table_rule_)) return;
    for (const auto& [path, weight] : state_dict(model_)) {
      const TablePlacement* const placement = local(weight).placement;
      if (placement == nullptr || placement->type != ShardingType::column_wise || !is_trainable(weight)) continue;
      fail("Sharding", "table \"", placement->table.name,
           "\" is column_wise, and RowWiseAdagrad needs whole rows: give the planner the rule");
    }
  }

  template <class Action>
  void on_checkpoint(std::string_view operation, const std::filesystem::path& folder, const Action& action) {
    std::vector<typename TrainingState<B>::Weight> weights;
    map_distinct_leaves<B>(model_, [&](const Path& path, const AnyTensor<B>& weight) {
      weights.push_back({path.str(), weight.shape(), table_info_of(weight) != nullptr, local(weight)});
      return weight;
    });
    TrainingState<B> state(communicator_, std::move(weights), optimizer_, maps_.state());
    or_abort(communicator_, [&] {
      try {
        action(state);
      } catch (const Error& error) {
        fail(kind_in_file(error), operation, folder.string(), ": ", error.what());
      }
    });
  }

  Model model_;
  Optimizer<B> optimizer_;
  std::optional<Sharding<B>> sharding_;
  GradientRules<B> rules_;
  Communicator communicator_;
  B backend_;
  Workspace<B> workspace_;
  MapTraining<B> maps_;
  Workspace<B> raw_ids_workspace_;
  FolderClaim folder_resumed_;
  FolderClaim folder_last_saved_;
  bool is_training_ = true;
  bool has_run_ = false;
};

}  // namespace detail
}  // namespace jagrec
