// The part of libfabric's binary interface that plait uses, so that a build needs no headers.
//
// libfabric allocates most of these and only ever appends to them, so each ends at the last member
// that plait needs. tests/native/fabric_abi.cpp compares them with the library's own headers.
#pragma once

#include <sys/types.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace plait::fabric::abi {

constexpr uint32_t version(uint32_t major, uint32_t minor) { return major << 16 | minor; }
constexpr uint64_t bit(int number) { return uint64_t{1} << number; }

// Capabilities, which also name kinds of access and of completion.
constexpr uint64_t msg = bit(1), rma = bit(2), read = bit(8), recv = bit(10), send = bit(11),
                   remote_read = bit(12);
// Modes.
constexpr uint64_t context = bit(59), context2 = bit(52);
constexpr uint64_t order_sas = bit(8);
constexpr int mr_local = 1 << 2, mr_virt_addr = 1 << 4, mr_allocated = 1 << 5, mr_prov_key = 1 << 6,
              mr_endpoint = 1 << 9;
constexpr int ep_rdm = 3, thread_domain = 3, progress_manual = 2, rm_enabled = 2, av_table = 2,
              cq_format_msg = 2, wait_none = 0, wait_fd = 3;
constexpr uint32_t sockaddr_any = 1, sockaddr_in6 = 3;
// Commands of `control`.
constexpr int getwait = 5, enable = 6;
// Errors beyond errno's.
constexpr int eavail = 259;

using Unused = void*;
using Address = uint64_t;
constexpr Address any_address = ~Address{};

struct Fid;
struct FidOps {
  size_t size;
  int (*close)(Fid*);
  int (*bind)(Fid*, Fid* other, uint64_t flags);
  int (*control)(Fid*, int command, void* argument);
};
struct Fid {
  size_t fclass;
  void* context;
  FidOps* ops;
};

struct TxAttr {
  uint64_t caps, mode, op_flags, msg_order, comp_order;
  size_t inject_size;
};
struct RxAttr {
  uint64_t caps, mode, op_flags, msg_order;
};
struct EpAttr {
  int type;
  uint32_t protocol, protocol_version;
  size_t max_msg_size;
};
struct DomainAttr {
  Unused domain;
  char* name;
  int threading, control_progress, data_progress, resource_mgmt, av_type, mr_mode;
  size_t mr_key_size;
};
struct FabricAttr {
  Unused fabric;
  char* name;
  char* prov_name;
};
struct LinkAttr {
  char* address;
  size_t mtu;
  size_t speed;
};
struct Nic {
  Fid fid;
  Unused device_attr, bus_attr;
  LinkAttr* link_attr;
};
struct Info {
  Info* next;
  uint64_t caps, mode;
  uint32_t addr_format;
  size_t src_addrlen, dest_addrlen;
  void* src_addr;
  Unused dest_addr, handle;
  TxAttr* tx_attr;
  RxAttr* rx_attr;
  EpAttr* ep_attr;
  DomainAttr* domain_attr;
  FabricAttr* fabric_attr;
  Nic* nic;
};

// The caller allocates these five, so they are whole.
struct AvAttr {
  int type, rx_ctx_bits;
  size_t count, ep_per_node;
  Unused name, map_addr;
  uint64_t flags;
};
struct CqAttr {
  size_t size;
  uint64_t flags;
  int format, wait_obj, signaling_vector, wait_cond;
  Unused wait_set;
};
struct CqEntry {
  void* op_context;
  uint64_t flags;
  size_t len;
};
struct CqError {
  void* op_context;
  uint64_t flags;
  size_t len;
  Unused buf;
  uint64_t data, tag;
  size_t olen;
  int err, prov_errno;
  void* err_data;
  size_t err_data_size;
  Address src_addr;  // from 1.20
};
struct Context {
  std::array<void*, 8> internal;
};

struct Mr {
  Fid fid;
  void* mem_desc;
  uint64_t key;
};

struct Av {
  struct Ops {
    size_t size;
    int (*insert)(Av*, const void* names, size_t count, Address*, uint64_t flags, void* context);
  };
  Fid fid;
  Ops* ops;
};

struct Cq {
  struct Ops {
    size_t size;
    ssize_t (*read)(Cq*, CqEntry*, size_t count);
    Unused readfrom;
    ssize_t (*readerr)(Cq*, CqError*, uint64_t flags);
  };
  Fid fid;
  Ops* ops;
};

struct Ep {
  struct CmOps {
    size_t size;
    Unused setname;
    int (*getname)(Fid*, void* name, size_t* length);
  };
  struct MsgOps {
    size_t size;
    ssize_t (*recv)(Ep*, void* data, size_t bytes, void* descriptor, Address, void* context);
    Unused recvv, recvmsg;
    ssize_t (*send)(Ep*, const void* data, size_t bytes, void* descriptor, Address, void* context);
  };
  struct RmaOps {
    size_t size;
    ssize_t (*read)(Ep*, void* data, size_t bytes, void* descriptor, Address, uint64_t from,
                    uint64_t key, void* context);
  };
  Fid fid;
  Unused ops;
  CmOps* cm;
  MsgOps* msg;
  RmaOps* rma;
};

struct Domain {
  struct Ops {
    size_t size;
    int (*av_open)(Domain*, AvAttr*, Av**, void* context);
    int (*cq_open)(Domain*, CqAttr*, Cq**, void* context);
    int (*endpoint)(Domain*, Info*, Ep**, void* context);
  };
  struct MrOps {
    size_t size;
    int (*reg)(Fid*, const void* data, size_t bytes, uint64_t access, uint64_t offset,
               uint64_t requested_key, uint64_t flags, Mr**, void* context);
  };
  Fid fid;
  Ops* ops;
  MrOps* mr;
};

struct Fabric {
  struct Ops {
    size_t size;
    int (*domain)(Fabric*, Info*, Domain**, void* context);
    Unused passive_ep, eq_open, wait_open;
    int (*trywait)(Fabric*, Fid**, int count);
  };
  Fid fid;
  Ops* ops;
};

// The functions that the library exports.
struct Library {
  uint32_t (*fi_version)();
  int (*fi_getinfo)(uint32_t version, const char* node, const char* service, uint64_t flags,
                    const Info* hints, Info**);
  Info* (*fi_dupinfo)(const Info*);
  void (*fi_freeinfo)(Info*);
  int (*fi_fabric)(FabricAttr*, Fabric**, void* context);
  const char* (*fi_strerror)(int);
};

}  // namespace plait::fabric::abi
