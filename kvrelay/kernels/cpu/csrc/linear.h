// Products with packed matrices, with the bias, the residual and SwiGLU applied on the way out.
#pragma once
#include <tuple>
#include <vector>

#include "panels.h"
#include "rowwise.h"

struct Product {
  const Matrix* matrix;
  const Matrix* up;  // if set, the result is silu(matrix x) * (up x)
  Rows in, out, residual;
  int64_t rows;
  const int32_t* pick = nullptr;  // the input row for each output row
  const float* weigh = nullptr;   // a factor for each output row's input
};

template <class Format>
class Products {
  using Operand = typename Format::Operand;
  static constexpr int64_t kBlockRows = 132;

  // A block of a product's rows, times one panel.
  struct Task {
    const Product* product;
    int64_t first, rows, panel;
    const char* then;  // the panel that its thread is likely to need next

    const char* weights() const { return panel_at<Format>(*product->matrix, panel); }
  };

  // The rows that a thread staged last, which its next task mostly needs again.
  struct Stage {
    Scratch memory;
    Staged<Operand> rows;
    std::tuple<int64_t, const float*, const int32_t*, const int32_t*, int64_t, int64_t, int64_t> source;
  };

 public:
  // `later` are the products that come next, if those are known.
  static void run(Team& team, const std::vector<Product>& products, const std::vector<Product>& later = {}) {
    static std::atomic<int64_t> calls;
    thread_local std::vector<Task> tasks;
    tasks.clear();
    int64_t blocks = 0;
    for (const Product& product : products) blocks = std::max(blocks, ceil_div(product.rows, kBlockRows));
    for (int64_t b = 0; b < blocks; ++b) {
      for (const Product& product : products) {
        const int64_t own = ceil_div(product.rows, kBlockRows), first = cut(product.rows, own, b);
        const int64_t rows = cut(product.rows, own, b + 1) - first;
        for (int64_t panel = 0; b < own && panel < panels_of(product); ++panel) {
          tasks.push_back({&product, first, rows, panel, nullptr});
        }
      }
    }
    const int64_t count = tasks.size();
    for (int64_t i = 0; i < count; ++i) tasks[i].then = tasks[std::min(i + 1, count - 1)].weights();
    for (int seat = 0; seat < team.size() && !later.empty(); ++seat) {
      tasks[team.first_task(count, seat + 1) - 1].then = first_panel(team, seat, later);
    }
    team.run(count, [all = tasks.data(), call = ++calls](int64_t i) { work(all[i], call); });
  }

 private:
  static int64_t panels_of(const Product& product) { return ceil_div(product.matrix->outputs, kPanel); }

  static const char* first_panel(const Team& team, int seat, const std::vector<Product>& products) {
    int64_t panels = 0;
    for (const Product& product : products) panels += panels_of(product);
    int64_t panel = team.first_task(panels * ceil_div(products[0].rows, kBlockRows), seat) % panels;
    const Product* product = products.data();
    while (panel >= panels_of(*product)) panel -= panels_of(*product++);
    return panel_at<Format>(*product->matrix, panel);
  }

  static void work(const Task& task, int64_t call) {
    thread_local Stage stages[2];
    const Product& product = *task.product;
    const Matrix &matrix = *product.matrix, *up = product.up;
    const auto staged = [&](const Matrix& of, Stage& last) {
      const decltype(last.source) source{call,     product.in.at + of.in_offset, product.pick, of.order,
                                         of.group, of.inputs,                    task.first};
      if (source != last.source) last.rows = stage(task, of, last.memory), last.source = source;
      return last.rows;
    };
    alignas(64) float sums[kBlockRows * kPanel], up_sums[kBlockRows * kPanel];
    const auto corner = [&](Rows rows) {
      if (rows.at) rows.at = rows[task.first] + matrix.out_offset + task.panel * kPanel;
      return rows;
    };
    const Upcoming last{task.then, corner(product.out), corner(product.residual)};
    multiply_panel<Format>(matrix, task.panel, staged(matrix, stages[0]), sums,
                           up ? Upcoming{panel_at<Format>(*up, task.panel)} : last);
    if (up) {
      const bool alike = up->order == matrix.order && up->group == matrix.group;
      multiply_panel<Format>(*up, task.panel, staged(*up, stages[!alike]), up_sums, last);
    }
    for (int64_t r = 0; r < task.rows; ++r) {
      finish(product, task.panel * kPanel, task.first + r, sums + r * kPanel, up_sums + r * kPanel);
    }
  }

  static Staged<Operand> stage(const Task& task, const Matrix& matrix, Scratch& memory) {
    thread_local Scratch reordered;
    const Product& product = *task.product;
    const int64_t inputs = matrix.inputs, width = round_up(inputs, matrix.group ? matrix.group : 1);
    const int64_t stride = round_up(width, 64) + 32;  // so that rows fall in different cache sets
    Operand* operands = memory.get<Operand>(task.rows * stride);
    for (int64_t r = 0, row = task.first; r < task.rows; ++r, ++row) {
      const float* in = product.in[product.pick ? product.pick[row] : row] + matrix.in_offset;
      if (matrix.order) {
        float* gathered = reordered.get<float>(inputs + kLanes);
        for (int64_t i = 0; i < inputs; ++i) gathered[i] = in[matrix.order[i]];
        in = gathered;
      }
      const float factor = product.weigh ? product.weigh[row] : 1.0f;
      for (int64_t i = 0; i < width; i += kLanes) {
        const Vec x = i < inputs ? load_first(in + i, inputs - i) * factor : Vec{};
        Format::store_operands(operands + r * stride + i, x);
      }
    }
    return {operands, stride, task.rows};
  }

  static INLINE void finish(const Product& product, int64_t first, int64_t row, const float* sums,
                            const float* up_sums) {
    const Matrix& matrix = *product.matrix;
    const int64_t at = matrix.out_offset + first, count = std::min(kPanel, matrix.outputs - first);
    for (int64_t i = 0; i < count; i += kLanes) {
      const auto biased = [&](const Matrix& of, const float* from) INLINED {
        return of.bias ? load(from + i) + load(of.bias + first + i) : load(from + i);
      };
      Vec y = biased(matrix, sums);
      if (product.up) y = gated(y, y) * biased(*product.up, up_sums);
      if (product.residual.at) y += load(product.residual[row] + at + i);
      store_first(product.out[row] + at + i, y, count - i);
    }
  }
};

inline void list_products(const Op& op, int64_t rows, std::vector<Product>& products) {
  const auto* matrices = static_cast<const Matrix*>(op.details);
  if (op.kind == kSwiGlu) products.push_back({matrices, matrices + 1, op.in[0], op.out, {}, rows});
  for (int64_t i = 0; op.kind == kLinear && i < op.count; ++i) {
    products.push_back({matrices + i, nullptr, op.in[0], op.out, op.in[1], rows});
  }
}

// `end` is that of the list that holds `op`.
template <class Format>
void linear(Team& team, const Op& op, const Op* end, int64_t rows) {
  thread_local std::vector<Product> products, later;
  products.clear(), later.clear();
  list_products(op, rows, products);
  for (const Op* next = &op + 1; next < end && later.empty(); ++next) list_products(*next, rows, later);
  Products<Format>::run(team, products, later);
}
