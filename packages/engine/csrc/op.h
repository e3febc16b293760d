// What a kernel is to the rest of the library: named arguments in, independent tasks out.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "vec.h"

// A tensor whose rows are contiguous.
template <class T>
struct Matrix {
  T* data;
  int rows, columns;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
};

// Bytes that are read row by row, in `count` planes at once. The matrix is the first plane. Memory
// gives a core up to half as much again for a few long streams as for one.
struct Planes : Matrix<const uint8_t> {
  int count = 1;

  int64_t gap() const { return rows * stride; }
};

template <class T>
constexpr const char* kTypeName = std::is_same_v<T, float>     ? "float32"
                                  : std::is_same_v<T, Half>    ? "float16"
                                  : std::is_same_v<T, BFloat>  ? "bfloat16"
                                  : std::is_same_v<T, uint8_t> ? "uint8"
                                  : std::is_same_v<T, Fp8>     ? "uint8"
                                  : std::is_same_v<T, int16_t> ? "int16"
                                  : std::is_same_v<T, int32_t> ? "int32"
                                                               : "int64";

// A tensor, a number, a name (which is in `type`) or nothing. arguments.py writes them.
struct Argument {
  const char* name;
  const char* type;
  void* data;
  int64_t rows, columns, stride;
  double number;

  template <class T>
  bool holds() const {
    return std::strcmp(type, kTypeName<std::remove_const_t<T>>) == 0;
  }

  template <class T>
  operator T*() const {
    if (data && !holds<T>()) throw std::invalid_argument(std::string(name) + " cannot be " + type);
    return static_cast<T*>(data);
  }

  template <class T>
  operator Matrix<T>() const {
    return {operator T*(), int(rows), int(columns), stride};
  }

  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  operator T() const {
    return T(number);
  }
};

// Valid only while an op is being constructed.
struct Arguments {
  const Argument* items;
  int count;

  const Argument& operator[](const char* name) const {
    for (int i = 0; i < count; ++i) {
      if (std::strcmp(name, items[i].name) == 0) return items[i];
    }
    throw std::invalid_argument(std::string("missing argument ") + name);
  }
};

// A piece of a launch, as one thread sees it.
class Task {
 public:
  int index;
  int rows;        // in use in this run
  float* scratch;  // this thread's own
  bool is_first;   // if not, the scratch is as an earlier task of this launch left it

  // For a revocable op: false if the task has gone to another thread, and must write nothing.
  virtual bool commit() = 0;

 protected:
  ~Task() = default;
};

// One kernel with its arguments bound.
//
// How the work is cut into tasks may depend on `rows`. The value of an output must not: each is
// reduced in one fixed order, by one task.
struct Op {
  explicit Op(const Arguments& arguments) : args(arguments) {}
  virtual ~Op() = default;

  virtual int tasks(int rows) const = 0;
  virtual void run(Task& task) const = 0;
  // True if a task writes only to its scratch until `commit` succeeds, and is safe to run on inputs
  // that are being overwritten. Then a thread that loses its core holds up no other.
  virtual bool revocable() const { return false; }
  // Floats of memory that a task needs for itself.
  virtual size_t scratch_size() const { return 0; }
  // What its tasks read from memory in order, if that is much. A thread that waits fetches it
  // early.
  virtual Planes stream() const { return {}; }

 protected:
  const Arguments& args;  // for the initializers of members
};

// An op whose rows are independent and cheap.
struct RowOp : Op {
  using Op::Op;
  static constexpr int kRowsPerTask = 8;

  virtual void run_row(int row) const = 0;

  int tasks(int rows) const final { return ceil_div(rows, kRowsPerTask); }
  void run(Task& task) const final {
    int end = std::min(task.rows, (task.index + 1) * kRowsPerTask);
    for (int row = task.index * kRowsPerTask; row < end; ++row) run_row(row);
  }
};

using OpFactory = std::unique_ptr<Op> (*)(const Arguments&);

inline std::map<std::string, OpFactory>& op_factories() {
  static std::map<std::string, OpFactory> factories;
  return factories;
}

template <class Kernel>
std::unique_ptr<Op> make_op(const Arguments& args) {
  return std::make_unique<Kernel>(args);
}

// Instantiates `Kernel` for whichever of `Types` the argument `name` holds.
template <template <class> class Kernel, class... Types>
std::unique_ptr<Op> make_op_for(const Arguments& args, const char* name) {
  std::unique_ptr<Op> op;
  (void)((args[name].template holds<Types>() && (op = make_op<Kernel<Types>>(args))) || ...);
  if (!op) throw std::invalid_argument(std::string(name) + " cannot be " + args[name].type);
  return op;
}

// A static one of these makes an op known by name.
struct Registration {
  Registration(const char* name, OpFactory factory) { op_factories()[name] = factory; }
};

// Calls `body` with a run-time count from 1 to Most as a compile-time constant.
template <int Most, class Body>
INLINE void with_constant(int count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}
