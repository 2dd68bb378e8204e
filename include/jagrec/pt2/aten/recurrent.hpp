#pragma once

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/pt2/call.hpp"

// Recurrent layers, unrolled over a fixed number of steps.
namespace jagrec::detail::pt2 {

/// From the input's and the hidden state's projections, the next state: the hidden one, and then an LSTM's cell.
inline Values recurrent_step(const std::string& kind, Value input, Value hidden, const Values& state) {
  const Dim width = state.front().size(-1);
  const auto gate = [&](Value all, int number) { return slice(all, -1, width * number, width * (number + 1)); };
  if (kind.starts_with("gru")) {
    const Value gates = sigmoid(slice(input, -1, 0, width * 2) + slice(hidden, -1, 0, width * 2));
    const Value candidate = tanh(gate(input, 2) + gate(gates, 0) * gate(hidden, 2));
    return {candidate + gate(gates, 1) * (state.front() - candidate)};
  }
  const Value all = input + hidden;
  if (!kind.starts_with("lstm")) return {kind.starts_with("rnn_relu") ? relu(all) : tanh(all)};
  const Value cell = sigmoid(gate(all, 1)) * state.back() + sigmoid(gate(all, 0)) * tanh(gate(all, 2));
  return {sigmoid(gate(all, 3)) * tanh(cell), cell};
}

/// One direction of one layer over [steps, batch, width]. `weights` are w_ih, w_hh, b_ih and b_hh. It updates `state`.
inline Value run_steps(const std::string& kind, Value x, const Values& weights, bool is_reversed, Values& state) {
  const Value inputs = linear(x, weights[0], weights[2]);
  const Index count = x.fixed_size(0);
  Values outputs;
  for (Index i = 0; i < count; ++i) {
    const Value input = select(inputs, 0, is_reversed ? count - 1 - i : i);
    state = recurrent_step(kind, input, linear(state.front(), weights[1], weights[3]), state);
    outputs.push_back(state.front());
  }
  if (is_reversed) std::ranges::reverse(outputs);
  return stack(outputs, 0);
}

inline Results recurrent_layers(Call& c) {
  const double dropout = c.number("dropout", 0);
  if (c.flag("train") && dropout > 0) fail("", "expected a model in eval mode, got dropout that is on");
  if (c.has("batch_sizes")) fail("", "expected a padded sequence, got a packed one");
  const Values parameters = c.tensors("params");
  const Values first_states = c.tensors("hx");
  const Index directions = c.flag("bidirectional") ? 2 : 1;
  const Index passes = directions * c.integer("num_layers");
  const Index per_pass = c.flag("has_biases") ? 4 : 2;
  if (std::ssize(parameters) != passes * per_pass || first_states.size() != (function_of(c) == "lstm" ? 2 : 1)) {
    fail("", "expected a state, and ", passes * per_pass, " parameters with no projection");
  }

  Value x = c.flag("batch_first") ? transpose(c.self(), 0, 1) : c.self();
  std::vector<Values> last_states(first_states.size());
  Values sides;
  for (Index pass = 0; pass < passes; ++pass) {
    Values weights(parameters.begin() + pass * per_pass, parameters.begin() + (pass + 1) * per_pass);
    weights.resize(4);
    Values state;
    for (const Value& first : first_states) state.push_back(select(first, 0, pass));
    sides.push_back(run_steps(function_of(c), x, weights, pass % directions == 1, state));
    for (std::size_t i = 0; i < state.size(); ++i) last_states[i].push_back(state[i]);
    if (std::ssize(sides) == directions) x = concat(std::exchange(sides, {}), -1);
  }
  Values results{c.flag("batch_first") ? transpose(x, 0, 1) : x};
  for (const Values& states : last_states) results.push_back(stack(states, 0));
  return results;
}

inline void add_recurrent(Lowerings& table) {
  table.add("gru lstm rnn_tanh rnn_relu", recurrent_layers);
  table.add("gru_cell lstm_cell rnn_tanh_cell rnn_relu_cell", [](Call& c) -> Results {
    const Values state = c.tensors("hx");
    if (state.empty()) fail("", "expected a state, got none");
    return recurrent_step(function_of(c), linear(c.self(), c.tensor("w_ih"), c.optional_tensor("b_ih")),
                          linear(state.front(), c.tensor("w_hh"), c.optional_tensor("b_hh")), state);
  });
}

}  // namespace jagrec::detail::pt2
