// plait's own declarations of libfabric's interface, against the library's headers.
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include "transport/fabric/abi.hpp"

namespace {

namespace ours = plait::fabric::abi;

#define SAME_MEMBER(own, real, member)                                   \
  static_assert(offsetof(ours::own, member) == offsetof(real, member) && \
                sizeof(ours::own::member) == sizeof(real::member))

SAME_MEMBER(Fid, fid, ops);
SAME_MEMBER(FidOps, fi_ops, close);
SAME_MEMBER(FidOps, fi_ops, bind);
SAME_MEMBER(FidOps, fi_ops, control);
SAME_MEMBER(TxAttr, fi_tx_attr, msg_order);
SAME_MEMBER(TxAttr, fi_tx_attr, inject_size);
SAME_MEMBER(RxAttr, fi_rx_attr, msg_order);
SAME_MEMBER(EpAttr, fi_ep_attr, type);
SAME_MEMBER(EpAttr, fi_ep_attr, max_msg_size);
SAME_MEMBER(DomainAttr, fi_domain_attr, name);
SAME_MEMBER(DomainAttr, fi_domain_attr, threading);
SAME_MEMBER(DomainAttr, fi_domain_attr, data_progress);
SAME_MEMBER(DomainAttr, fi_domain_attr, resource_mgmt);
SAME_MEMBER(DomainAttr, fi_domain_attr, av_type);
SAME_MEMBER(DomainAttr, fi_domain_attr, mr_mode);
SAME_MEMBER(DomainAttr, fi_domain_attr, mr_key_size);
SAME_MEMBER(FabricAttr, fi_fabric_attr, prov_name);
SAME_MEMBER(LinkAttr, fi_link_attr, speed);
SAME_MEMBER(Nic, fid_nic, link_attr);
SAME_MEMBER(Info, fi_info, caps);
SAME_MEMBER(Info, fi_info, mode);
SAME_MEMBER(Info, fi_info, addr_format);
SAME_MEMBER(Info, fi_info, src_addrlen);
SAME_MEMBER(Info, fi_info, src_addr);
SAME_MEMBER(Info, fi_info, tx_attr);
SAME_MEMBER(Info, fi_info, rx_attr);
SAME_MEMBER(Info, fi_info, ep_attr);
SAME_MEMBER(Info, fi_info, domain_attr);
SAME_MEMBER(Info, fi_info, fabric_attr);
SAME_MEMBER(Info, fi_info, nic);
SAME_MEMBER(AvAttr, fi_av_attr, count);
SAME_MEMBER(CqAttr, fi_cq_attr, format);
SAME_MEMBER(CqAttr, fi_cq_attr, wait_obj);
SAME_MEMBER(CqEntry, fi_cq_msg_entry, flags);
SAME_MEMBER(CqEntry, fi_cq_msg_entry, len);
SAME_MEMBER(CqError, fi_cq_err_entry, err);
SAME_MEMBER(CqError, fi_cq_err_entry, err_data_size);
SAME_MEMBER(Mr, fid_mr, mem_desc);
SAME_MEMBER(Mr, fid_mr, key);
SAME_MEMBER(Av, fid_av, ops);
SAME_MEMBER(Av::Ops, fi_ops_av, insert);
SAME_MEMBER(Cq, fid_cq, ops);
SAME_MEMBER(Cq::Ops, fi_ops_cq, read);
SAME_MEMBER(Cq::Ops, fi_ops_cq, readerr);
SAME_MEMBER(Ep, fid_ep, cm);
SAME_MEMBER(Ep, fid_ep, msg);
SAME_MEMBER(Ep, fid_ep, rma);
SAME_MEMBER(Ep::CmOps, fi_ops_cm, getname);
SAME_MEMBER(Ep::MsgOps, fi_ops_msg, recv);
SAME_MEMBER(Ep::MsgOps, fi_ops_msg, send);
SAME_MEMBER(Ep::RmaOps, fi_ops_rma, read);
SAME_MEMBER(Domain, fid_domain, ops);
SAME_MEMBER(Domain, fid_domain, mr);
SAME_MEMBER(Domain::Ops, fi_ops_domain, av_open);
SAME_MEMBER(Domain::Ops, fi_ops_domain, cq_open);
SAME_MEMBER(Domain::Ops, fi_ops_domain, endpoint);
SAME_MEMBER(Domain::MrOps, fi_ops_mr, reg);
SAME_MEMBER(Fabric, fid_fabric, ops);
SAME_MEMBER(Fabric::Ops, fi_ops_fabric, domain);
SAME_MEMBER(Fabric::Ops, fi_ops_fabric, trywait);

static_assert(sizeof(ours::AvAttr) == sizeof(fi_av_attr) &&
              sizeof(ours::CqAttr) == sizeof(fi_cq_attr) &&
              sizeof(ours::CqEntry) == sizeof(fi_cq_msg_entry) &&
              sizeof(ours::CqError) >= sizeof(fi_cq_err_entry) &&
              sizeof(ours::Context) == sizeof(fi_context2));

static_assert(ours::version(1, 18) == FI_VERSION(1, 18) && ours::any_address == FI_ADDR_UNSPEC);
static_assert(ours::msg == FI_MSG && ours::rma == FI_RMA && ours::read == FI_READ &&
              ours::recv == FI_RECV && ours::send == FI_SEND &&
              ours::remote_read == FI_REMOTE_READ);
static_assert(ours::context == FI_CONTEXT && ours::context2 == FI_CONTEXT2 &&
              ours::order_sas == FI_ORDER_SAS);
static_assert(ours::mr_local == FI_MR_LOCAL && ours::mr_virt_addr == FI_MR_VIRT_ADDR &&
              ours::mr_allocated == FI_MR_ALLOCATED && ours::mr_prov_key == FI_MR_PROV_KEY &&
              ours::mr_endpoint == FI_MR_ENDPOINT);
static_assert(ours::ep_rdm == FI_EP_RDM && ours::thread_domain == FI_THREAD_DOMAIN &&
              ours::progress_manual == FI_PROGRESS_MANUAL && ours::rm_enabled == FI_RM_ENABLED &&
              ours::av_table == FI_AV_TABLE && ours::cq_format_msg == FI_CQ_FORMAT_MSG &&
              ours::wait_none == FI_WAIT_NONE && ours::wait_fd == FI_WAIT_FD);
static_assert(ours::sockaddr_any == FI_SOCKADDR && ours::sockaddr_in6 == FI_SOCKADDR_IN6 &&
              ours::getwait == FI_GETWAIT && ours::enable == FI_ENABLE &&
              ours::eavail == FI_EAVAIL);

}  // namespace
