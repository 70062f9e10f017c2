// What a finished receive or probe gives Python.
#pragma once

#include "bindings/python.hpp"

namespace plait {

// `plait.Status`.
struct MessageStatus {
  int64_t source = -1;
  int64_t tag = -1;
  uint64_t nbytes = 0;
  uint32_t dtype = 0;               // as in `Envelope`
  size_t item_bytes = 0;            // zero if only `dtype` tells
  std::optional<uint32_t> claimed;  // the message's number, if a probe has set it aside
};

// Null unless the object is a `Status`.
MessageStatus* as_status(PyObject* object);

class Delivery {
 public:
  Delivery() = default;
  // Either may be null: a `Status` to fill, and the NumPy dtype of an array that is allocated.
  Delivery(nb::handle status, nb::handle dtype)
      : status_(nb::borrow(status)), dtype_(nb::borrow(dtype)) {}

  // A probe gives its status. A receive gives its object, its new array, or else its source.
  nb::object result(MessageOp& operation);
  nb::object status(const MessageOp& operation);

 private:
  nb::object array(MessageOp& operation);

  nb::object status_;
  nb::object dtype_;
  nb::object array_;
  nb::object result_;
};

}  // namespace plait
