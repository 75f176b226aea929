package network

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	mdnetlink "github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// This file has the parts that rules are made of.

const (
	// maxElementsAtOnce keeps one message within the size of a netlink attribute.
	maxElementsAtOnce = 500
	// nftBufferSize has room for a whole table, which is sent as one batch, and for the answers to it.
	nftBufferSize = 32 << 20
)

// These are the first of the 32-bit registers, in which a key of several parts is put together.
const (
	reg0 uint32 = unix.NFT_REG32_00 + iota
	reg1
	reg2
)

// The offsets of the addresses in an IPv4 header.
const (
	sourceOffset      = 12
	destinationOffset = 16
)

// openRules returns a connection to the rules of the calling thread's namespace.
func openRules() (*nftables.Conn, error) {
	return nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(c *mdnetlink.Conn) error {
		return errors.Join(c.SetWriteBuffer(nftBufferSize), c.SetReadBuffer(nftBufferSize))
	}))
}

// withRules calls use with such a connection, and closes that.
func withRules(use func(*nftables.Conn) error) error {
	conn, err := openRules()
	if err != nil {
		return err
	}
	return errors.Join(use(conn), conn.CloseLasting())
}

// The types of the parts of a set's keys and values.
var (
	addressType = nftables.TypeIPAddr
	portType    = nftables.TypeInetService
	numberType  = nftables.TypeMark
)

// table is a table that is being written. It replaces the one of its name in one step, at commit.
type table struct {
	conn *nftables.Conn
	*nftables.Table
	lastSetID uint32
	err       error
}

func newTable(conn *nftables.Conn, name string) *table {
	t := &nftables.Table{Family: nftables.TableFamilyIPv4, Name: name}
	conn.DelTable(conn.AddTable(t)) // Only one that exists can be deleted.
	return &table{conn: conn, Table: conn.AddTable(t)}
}

func (t *table) commit() error { return errors.Join(t.err, t.conn.Flush()) }

func (t *table) hook(name string, kind nftables.ChainType, hook *nftables.ChainHook, priority *nftables.ChainPriority) *nftables.Chain {
	return t.conn.AddChain(&nftables.Chain{Table: t.Table, Name: name, Type: kind, Hooknum: hook, Priority: priority})
}

func (t *table) chain(name string) *nftables.Chain {
	return t.conn.AddChain(&nftables.Chain{Table: t.Table, Name: name})
}

// exprs is a part of a rule.
type exprs []expr.Any

func (t *table) rule(chain *nftables.Chain, parts ...exprs) {
	t.conn.AddRule(&nftables.Rule{Table: t.Table, Chain: chain, Exprs: slices.Concat(parts...)})
}

// set adds a set whose keys have those parts. With a type of value, it is a map.
func (t *table) set(name string, value *nftables.SetDatatype, elements []nftables.SetElement, key ...nftables.SetDatatype) *nftables.Set {
	t.lastSetID++ // The library would take one from a counter that all goroutines share.
	s := &nftables.Set{Table: t.Table, ID: t.lastSetID, Name: name, KeyType: key[0]}
	if len(key) > 1 {
		s.KeyType = nftables.MustConcatSetType(key...)
	}
	if value != nil {
		s.IsMap = true
		s.DataType = *value
	}
	t.err = errors.Join(t.err, t.conn.AddSet(s, nil))
	for some := range slices.Chunk(elements, maxElementsAtOnce) {
		t.err = errors.Join(t.err, t.conn.SetAddElements(s, some))
	}
	return s
}

func nativeBytes(n uint32) []byte { return binary.NativeEndian.AppendUint32(nil, n) }

func portBytes(port uint16) []byte { return binary.BigEndian.AppendUint16(nil, port) }

// endpointKey is an address and a port as two parts of a key, each of which fills a register.
func endpointKey(e netip.AddrPort) []byte {
	return slices.Concat(e.Addr().AsSlice(), portBytes(e.Port()), []byte{0, 0})
}

func loadAddress(offset, register uint32) exprs {
	return exprs{&expr.Payload{DestRegister: register, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: 4}}
}

func loadPort(register uint32) exprs {
	return exprs{&expr.Payload{DestRegister: register, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2}}
}

func compare(op expr.CmpOp, data []byte) exprs {
	return exprs{&expr.Cmp{Op: op, Register: reg0, Data: data}}
}

func masked(mask []byte) exprs {
	return exprs{&expr.Bitwise{SourceRegister: reg0, DestRegister: reg0, Len: 4, Mask: mask, Xor: make([]byte, 4)}}
}

func addressIs(offset uint32, op expr.CmpOp, p netip.Prefix) exprs {
	return slices.Concat(loadAddress(offset, reg0), masked(ipNet(p).Mask), compare(op, p.Addr().AsSlice()))
}

// linkIs takes expr.MetaKeyIIFNAME or expr.MetaKeyOIFNAME.
func linkIs(which expr.MetaKey, name string) exprs {
	return slices.Concat(exprs{&expr.Meta{Key: which, Register: reg0}}, compare(expr.CmpOpEq, append([]byte(name), 0)))
}

func protocolIs(protocol byte) exprs {
	return slices.Concat(exprs{&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: reg0}}, compare(expr.CmpOpEq, []byte{protocol}))
}

// portProtocols are those that have ports, and that the rules let through by port.
var portProtocols = []byte{unix.IPPROTO_TCP, unix.IPPROTO_UDP}

func portIs(port uint16) exprs {
	return slices.Concat(loadPort(reg0), compare(expr.CmpOpEq, portBytes(port)))
}

// trackedAs takes expr.CtKeySTATE or expr.CtKeySTATUS, and matches a connection that has one of the bits.
func trackedAs(which expr.CtKey, bits uint32) exprs {
	return slices.Concat(exprs{&expr.Ct{Key: which, Register: reg0}}, masked(nativeBytes(bits)), compare(expr.CmpOpNeq, nativeBytes(0)))
}

var isAnswered = trackedAs(expr.CtKeySTATE, expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED)

var isForLocalAddress = slices.Concat(exprs{&expr.Fib{Register: reg0, FlagDADDR: true, ResultADDRTYPE: true}}, compare(expr.CmpOpEq, nativeBytes(unix.RTN_LOCAL)))

// translate changes an end of a connection to the address in the first register, and if need be to the port in the second.
func translate(end expr.NATType, withPort bool) exprs {
	nat := &expr.NAT{Type: end, Family: unix.NFPROTO_IPV4, RegAddrMin: reg0}
	if withPort {
		nat.RegProtoMin = reg1
		nat.Specified = true
	}
	return exprs{nat}
}

// leadTo changes a connection's destination.
func leadTo(to netip.AddrPort) exprs {
	load := exprs{&expr.Immediate{Register: reg0, Data: to.Addr().AsSlice()}, &expr.Immediate{Register: reg1, Data: portBytes(to.Port())}}
	return slices.Concat(load, translate(expr.NATTypeDestNAT, true))
}

// limitSegmentSize lowers the largest TCP segment that a connection's first packets ask for. The kernel never raises it.
func limitSegmentSize(size uint16) exprs {
	const flagsOffset, syn, segmentSizeOption = 13, 0x02, 2
	return slices.Concat(protocolIs(unix.IPPROTO_TCP), exprs{
		&expr.Payload{DestRegister: reg0, Base: expr.PayloadBaseTransportHeader, Offset: flagsOffset, Len: 1},
		&expr.Bitwise{SourceRegister: reg0, DestRegister: reg0, Len: 1, Mask: []byte{syn}, Xor: []byte{0}},
		&expr.Cmp{Op: expr.CmpOpNeq, Register: reg0, Data: []byte{0}},
		&expr.Immediate{Register: reg0, Data: portBytes(size)},
		&expr.Exthdr{SourceRegister: reg0, Op: expr.ExthdrOpTcpopt, Type: segmentSizeOption, Offset: 2, Len: 2},
	})
}

// isIn looks up the key that has been loaded.
func isIn(s *nftables.Set) exprs {
	return exprs{&expr.Lookup{SourceRegister: reg0, SetName: s.Name, SetID: s.ID}}
}

// mapped is isIn for a map, and puts the value in a register.
func mapped(s *nftables.Set, register uint32) exprs {
	return exprs{&expr.Lookup{SourceRegister: reg0, DestRegister: register, IsDestRegSet: true, SetName: s.Name, SetID: s.ID}}
}

var (
	accept     = exprs{&expr.Verdict{Kind: expr.VerdictAccept}}
	drop       = exprs{&expr.Verdict{Kind: expr.VerdictDrop}}
	masquerade = exprs{&expr.Masq{}}
)
