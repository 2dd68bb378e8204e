#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "jagrec/core/shape.hpp"
#include "jagrec/pytree/attribute.hpp"

// The JSON of PyTorch's torch/_export/serde/schema.py. A union is a record with one field, such as {"as_int": 3}.
namespace jagrec::detail::pt2 {

inline constexpr Index schema_major_version = 8;

/// Which member a union holds.
inline const std::string& tag_of(const Attribute& choice) {
  if (choice.record().size() != 1) fail("schema", "expected a record of one field, got ", choice.record().keys());
  return choice.record().keys()[0];
}

inline const Attribute& member_of(const Attribute& choice) { return choice[tag_of(choice)]; }

/// Null if the record lacks the field.
inline Attribute field_or_null(const Attribute& record, std::string_view name) {
  return !record.is_null() && record.record().contains(name) ? record[name] : Attribute();
}

/// The items of a list of any kind, each as an argument of its own. Anything else is its only item.
inline Attribute::List items_of(const Attribute& argument) {
  static const std::map<std::string, std::string> item_tags{
      {"as_tensors", "as_tensor"},    {"as_ints", "as_int"},         {"as_floats", "as_float"},
      {"as_bools", "as_bool"},        {"as_sym_ints", "as_sym_int"}, {"as_sym_floats", "as_sym_float"},
      {"as_sym_bools", "as_sym_bool"}};
  const std::string& tag = tag_of(argument);
  if (tag == "as_optional_tensors") return argument[tag].list();
  if (tag == "as_optional_tensor") return {argument[tag]};
  if (!item_tags.contains(tag)) return {argument};
  Attribute::List items;
  for (const Attribute& item : argument[tag].list()) items.emplace_back(Attribute::Record{{item_tags.at(tag), item}});
  return items;
}

/// The tensor or the symbolic number that an item refers to. Empty for a literal.
inline std::string name_in(const Attribute& item) {
  const std::string& tag = tag_of(item);
  if (tag == "as_tensor") return item[tag]["name"].string();
  const bool is_symbolic = tag == "as_sym_int" || tag == "as_sym_float" || tag == "as_sym_bool";
  return is_symbolic && tag_of(item[tag]) == "as_name" ? item[tag]["as_name"].string() : "";
}

/// Throws for one that jagrec's tensors cannot hold.
inline DType dtype_of_code(Index code) {
  static const std::map<Index, DType> dtypes{{1, DType::uint8},   {2, DType::int8},     {4, DType::int32},
                                             {5, DType::int64},   {6, DType::float16},  {7, DType::float32},
                                             {8, DType::float64}, {12, DType::boolean}, {13, DType::bfloat16}};
  if (dtypes.contains(code)) return dtypes.at(code);
  static const std::map<Index, std::string> others{
      {3, "int16"}, {9, "complex32"}, {10, "complex64"}, {11, "complex128"}};
  fail("dtype", "expected a float of 16 to 64 bits, int32, int64, int8, uint8 or bool, got ",
       others.contains(code) ? others.at(code) : text("PyTorch's type number ", code));
}

/// A size that does not depend on the inputs.
inline std::optional<Index> fixed_size(const Attribute& size) {
  if (tag_of(size) != "as_int") return std::nullopt;
  if (size["as_int"].integer() < 0) fail("schema", "expected a size of 0 or more, got ", size["as_int"]);
  return size["as_int"].integer();
}

/// SymPy's text for a symbolic size, or nothing for a fixed one. Sizes with the same text are equal.
inline std::string formula_of(const Attribute& size) {
  return tag_of(size) == "as_expr" ? size["as_expr"]["expr_str"].string() : "";
}

/// From a TensorMeta.
inline TensorType type_of(const Attribute& meta) {
  std::vector<Index> sizes;
  for (const Attribute& size : meta["sizes"].list()) sizes.push_back(fixed_size(size).value_or(dynamic));
  return {dtype_of_code(meta["dtype"].integer()), Shape(sizes)};
}

/// The path of the innermost module, from a node's `key,path,class;key,path,class`. A second call's has an `@1`.
inline std::string innermost_module(std::string_view stack) {
  stack.remove_prefix(stack.rfind(';') + 1);
  stack = stack.substr(0, stack.rfind(','));
  stack.remove_prefix(stack.find(',') + 1);
  return std::string(stack.substr(0, stack.find('@')));
}

/// `model.py:12: x = f(x)`, for the innermost frame of a traceback that is not PyTorch's own.
inline std::string source_line(std::string_view traceback) {
  constexpr std::string_view opening = "File \"";
  std::string found;
  for (std::size_t at = traceback.find(opening); at != std::string_view::npos; at = traceback.find(opening, at + 1)) {
    constexpr std::size_t longest_frame = 1000;
    std::string_view frame = traceback.substr(at + opening.size(), longest_frame);
    const auto take = [&](std::string_view ending) {
      const std::string_view taken = frame.substr(0, frame.find(ending));
      frame.remove_prefix(std::min(frame.size(), taken.size() + ending.size()));
      return taken;
    };
    const std::string_view file = take("\", line ");
    const std::string_view line = take(",");
    take("\n");
    std::string_view code = take("\n");
    code.remove_prefix(std::min(code.size(), code.find_first_not_of(' ')));
    if (found.empty() || file.find("/torch/") == std::string_view::npos) found = text(file, ':', line, ": ", code);
  }
  return found;
}

}  // namespace jagrec::detail::pt2
