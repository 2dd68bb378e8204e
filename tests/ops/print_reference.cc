#include <iostream>

#include "tests/ops/reference.hpp"

int main() { std::cout << test::ops::reference(); }
