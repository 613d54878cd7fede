// A call, planned: what it launches, and where everything lies in its workspace.
#pragma once

#include <concepts>
#include <cstddef>
#include <new>
#include <string>
#include <utility>

#include "common/formats/rows.hpp"

namespace falchion::detail::cuda {

/// The workspace on offer. A plan is laid out in it, and if that takes more than `bytes` the plan must not run.
struct Offer {
  void* data = nullptr;
  int64_t bytes = 0;
  bool can_grow = false;  ///< the caller would come back with more, if that is faster

  [[nodiscard]] bool allows(int64_t needed) const { return can_grow || needed <= bytes; }
};

/// Hands out aligned parts of a workspace that may start anywhere. Over a null workspace it only counts.
class WorkspaceParts {
 public:
  explicit WorkspaceParts(void* workspace)
      : base_(static_cast<uint8_t*>(workspace) + -reinterpret_cast<uintptr_t>(workspace) % kAlignment) {}

  uint8_t* take(int64_t bytes) {
    const int64_t offset = std::exchange(taken_, taken_ + round_up(bytes, kAlignment));
    return base_ ? base_ + offset : nullptr;
  }

  /// The most that take() could hand out next, of the offer that these parts are in.
  [[nodiscard]] Offer rest_of(const Offer& offer) const {
    return {base_ ? base_ + taken_ : nullptr, greater(offer.bytes / kAlignment * kAlignment - kAlignment - taken_, 0),
            offer.can_grow};
  }

  [[nodiscard]] int64_t bytes_needed() const { return taken_ == 0 ? 0 : taken_ + kAlignment; }

 private:
  static constexpr int64_t kAlignment = 256;

  uint8_t* base_;
  int64_t taken_ = 0;
};

/// A plan in words, for people and for tuning files.
struct PlanSummary {
  std::string name;
  std::string shape;  ///< all that the choice depends on, but for the tokens
  int64_t tokens = 0;
  float microseconds = 0;  ///< predicted
};

/// It refers to its problem and to its machine's queue, which must outlive it.
class Plan {
 public:
  virtual ~Plan() = default;

  [[nodiscard]] virtual int64_t workspace_bytes() const { return 0; }
  /// It has no name where there was nothing to choose.
  [[nodiscard]] virtual PlanSummary summary() const { return {}; }
  virtual void run() const = 0;

  /// Where run() begins by rounding a product's tokens to FP8, if it does. A caller can fill those rows itself, and go
  /// on with run_on_rounded_tokens().
  [[nodiscard]] virtual const QuantizedRows* rounded_tokens() const { return nullptr; }
  virtual void run_on_rounded_tokens() const { run(); }
};

/// For a call with no workspace and nothing to choose.
template <class Run>
class SimplePlan final : public Plan {
 public:
  explicit SimplePlan(Run run) : run_(std::move(run)) {}
  void run() const override { run_(); }

 private:
  Run run_;
};

/// Holds any family's plan in place, because a warm call has no time for the heap.
class AnyPlan {
 public:
  /// Runs nothing.
  AnyPlan() : AnyPlan(SimplePlan([] {})) {}

  template <std::derived_from<Plan> Held>
  AnyPlan(Held&& plan)  // NOLINT(bugprone-forwarding-reference-overload): only a plan that is an rvalue
      : move_([](Plan& from, void* to) -> Plan* { return new (to) Held(std::move(static_cast<Held&>(from))); }),
        plan_(move_(plan, room_)) {
    static_assert(sizeof(Held) <= sizeof(room_) && alignof(Held) <= alignof(std::max_align_t));
  }

  AnyPlan(AnyPlan&& other) noexcept : move_(other.move_), plan_(move_(*other.plan_, room_)) {}
  AnyPlan& operator=(AnyPlan&& other) noexcept {
    plan_->~Plan();
    move_ = other.move_;
    plan_ = move_(*other.plan_, room_);
    return *this;
  }
  ~AnyPlan() { plan_->~Plan(); }

  const Plan* operator->() const { return plan_; }

 private:
  alignas(std::max_align_t) std::byte room_[1024];
  Plan* (*move_)(Plan& from, void* to);
  Plan* plan_;
};

}  // namespace falchion::detail::cuda
