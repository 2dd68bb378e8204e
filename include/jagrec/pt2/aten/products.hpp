#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "jagrec/pt2/aten/reductions.hpp"

// Products and distances.
namespace jagrec::detail::pt2 {

/// An operand of `einsum`, with a letter for each axis. Those under an ellipsis get digits, from the last backwards.
struct Labelled {
  Value value;
  std::string labels;

  static std::string spell_out(std::string labels, int rank) {
    const std::size_t dots = labels.find("...");
    if (dots == std::string::npos) return labels;
    const int hidden = std::clamp(rank - static_cast<int>(labels.size()) + 3, 0, Shape::rank_limit);
    return labels.replace(dots, 3, std::string("76543210").substr(Shape::rank_limit - hidden));
  }

  Labelled(Value x, const std::string& subscripts) : value(x), labels(spell_out(subscripts, x.rank())) {
    if (std::ssize(labels) != x.rank()) fail("", "expected a subscript for each axis of ", x.type());
  }

  bool has(char label) const { return labels.find(label) != std::string::npos; }
  int axis_of(char label) const { return static_cast<int>(labels.find(label)); }

  /// Takes the diagonal of each repeated label, and sums over those that are not `needed`.
  void simplify(const std::string& needed) {
    for (int axis = 0; axis < value.rank();) {
      const char label = labels[axis];
      if (const int last = static_cast<int>(labels.rfind(label)); last != axis) {
        value = diagonal(value, 0, axis, last);
        labels.erase(last, 1).erase(axis, 1).push_back(label);
      } else if (needed.find(label) == std::string::npos) {
        value = sum(value, {axis});
        labels.erase(axis, 1);
      } else {
        ++axis;
      }
    }
  }

  Value arranged(const std::string& order) const {
    std::vector<int> axes;
    for (const char label : order) axes.push_back(axis_of(label));
    return permute(value, axes);
  }
};

/// The product of two operands as one batch of matrices, summed over the labels that they share and are not `needed`.
inline Labelled contract(Labelled a, Labelled b, const std::string& needed) {
  a.simplify(needed + b.labels);
  b.simplify(needed + a.labels);
  std::string batch;
  std::string rows;
  std::string depth;
  std::string columns;
  for (const char label : a.labels) {
    // A size of 1 broadcasts, which only a batch's axes can.
    const bool broadcasts =
        b.has(label) && (a.value.size(a.axis_of(label)).known() == 1) != (b.value.size(b.axis_of(label)).known() == 1);
    (!b.has(label) ? rows : broadcasts || needed.find(label) != std::string::npos ? batch : depth).push_back(label);
  }
  for (const char label : b.labels) {
    if (!a.has(label)) columns.push_back(label);
  }
  const Value left = a.arranged(batch + rows + depth);
  const Value right = b.arranged(batch + depth + columns);
  const auto outer = static_cast<int>(batch.size());
  const int left_split = outer + static_cast<int>(rows.size());
  const int right_split = outer + static_cast<int>(depth.size());
  const auto as_matrices = [&](Value x, int split) { return merge_axes(merge_axes(x, split, x.rank()), outer, split); };
  Value product = matmul(as_matrices(left, left_split), as_matrices(right, right_split));
  if (columns.size() != 1) product = respliced(product, outer + 1, 1, sizes_between(right, right_split, right.rank()));
  if (rows.size() != 1) product = respliced(product, outer, 1, sizes_between(left, outer, left_split));
  return {product, batch + rows + columns};
}

inline Value einsum(std::string equation, const Values& operands, int result_rank) {
  std::erase(equation, ' ');
  const std::size_t arrow = equation.find("->");
  std::vector<Labelled> terms;
  std::string all;
  for (std::string_view rest = std::string_view(equation).substr(0, arrow); const Value& operand : operands) {
    const std::string_view subscripts = rest.substr(0, rest.find(','));
    all += terms.emplace_back(operand, std::string(subscripts)).labels;
    rest.remove_prefix(std::min(rest.size(), subscripts.size() + 1));
  }
  constexpr std::size_t most_operands = 64;
  if (terms.empty() || terms.size() > most_operands) fail("", "expected 1 to 64 operands, got ", terms.size());
  std::string result = arrow == std::string::npos ? "..." : equation.substr(arrow + 2);
  for (char letter = 'A'; arrow == std::string::npos && letter <= 'z'; ++letter) {
    if (std::ranges::count(all, letter) == 1) result.push_back(letter);
  }
  result = Labelled::spell_out(result, result_rank);

  Labelled product = terms.front();
  for (std::size_t next = 1; next < terms.size(); ++next) {
    std::string needed = result;
    for (std::size_t later = next + 1; later < terms.size(); ++later) needed += terms[later].labels;
    product = contract(product, terms[next], needed);
  }
  product.simplify(result);
  return product.arranged(result);
}

/// beta · self + alpha · product. A beta of 0 ignores even a NaN.
inline Results add_product(Call& c, Value product) {
  const Value self = c.self();
  const Operand beta = c.operand("beta", 1);
  product = scaled(product, c.operand("alpha", 1));
  return beta.is(0) ? product : product + scaled(self, beta);
}

inline Value product_of_arguments(Call& c, Index first) {
  return matmul(c.tensor(c.name_at(first)), c.tensor(c.name_at(first + 1)));
}

inline void add_products(Lowerings& table) {
  table.add("linear", [](Call& c) -> Results {
    const Value weight = c.tensor("weight");
    const Value bias = c.optional_tensor("bias");
    if (weight.rank() == 2 && (!bias.present() || bias.rank() == 1)) return linear(c.self(), weight, bias);
    const Value product = weight.rank() == 1 ? matmul(c.self(), weight) : linear(c.self(), weight);
    return bias.present() ? product + bias : product;
  });
  table.add("matmul mm bmm mv dot vdot", [](Call& c) -> Results { return product_of_arguments(c, 0); });
  table.add("addmm baddbmm addmv", [](Call& c) { return add_product(c, product_of_arguments(c, 1)); });
  table.add("addbmm", [](Call& c) { return add_product(c, sum(product_of_arguments(c, 1), {0})); });
  table.add("outer", [](Call& c) -> Results { return unsqueeze(c.self(), 1) * c.tensor("vec2"); });
  table.add("linalg_vecdot",
            [](Call& c) -> Results { return sum(c.tensor("x") * c.tensor("y"), {c.integer("dim", -1)}); });
  table.add("einsum", [](Call& c) -> Results {
    c.ignore({"path"});
    return einsum(c.string("equation"), c.tensors("tensors"), c.result_type().shape.rank());
  });
  table.add("bilinear", [](Call& c) -> Results {
    const Value x = c.self();
    const Value product = einsum("...i,kij,...j->...k", {x, c.tensor("weight"), c.tensor("input2")}, x.rank());
    return c.has("bias") ? product + c.tensor("bias") : product;
  });
  table.add("cosine_similarity", [](Call& c) -> Results {
    const int axis = c.integer("dim", 1);
    const auto unit = [&](Value x) { return x / maximum(vector_norm(x, 2, {axis}, true), c.number("eps", 1e-8)); };
    const Values both = broadcast({c.tensor("x1"), c.tensor("x2")});
    return sum(unit(both[0]) * unit(both[1]), {axis});
  });
  table.add("pairwise_distance", [](Call& c) -> Results {
    const Value gaps = c.tensor("x1") - c.tensor("x2") + c.number("eps", 1e-6);
    return vector_norm(gaps, c.number("p", 2), {-1}, c.flag("keepdim"));
  });
  table.add("cdist _cdist_forward", [](Call& c) -> Results {
    c.ignore({"compute_mode"});
    return vector_norm(unsqueeze(c.tensor("x1"), -2) - unsqueeze(c.tensor("x2"), -3), c.number("p", 2), {-1}, false);
  });
  table.add("pdist _pdist_forward", [](Call& c) -> Results {
    const Value x = c.self();
    const Values pairs = nonzero(triangle(c.draft(), x.size(0), x.size(0), /*is_lower=*/false, 1));
    return vector_norm(index_select(x, 0, pairs[0]) - index_select(x, 0, pairs[1]), c.number("p", 2), {-1}, false);
  });
}

}  // namespace jagrec::detail::pt2
