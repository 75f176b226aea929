package dispatcher

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/base/loop"
	"muster/internal/discovery"
	"muster/pb"
	"muster/store"
)

// This file gives nodes the addresses of the private network that they ask for.

const (
	// addressSweepInterval is how often the addresses of services that are gone are looked for. One is freed at the second look.
	addressSweepInterval = time.Hour
	// maxAddressesFreed bounds what one sweep frees.
	maxAddressesFreed = 5000
)

// GetSubnet implements pb.DispatcherServer.
func (d *Dispatcher) GetSubnet(ctx context.Context, asked *pb.Subnet) (*pb.SubnetGrant, error) {
	if len(asked.PublicKey) != 32 {
		return nil, status.Error(codes.InvalidArgument, "a WireGuard key has 32 bytes")
	}
	grant, err := d.store.GrantSubnet(ctx, caller.Of(ctx).Node, asked)
	return grant, addressStatus(err)
}

// GetServiceAddress implements pb.DispatcherServer.
func (d *Dispatcher) GetServiceAddress(ctx context.Context, req *pb.ServiceAddress) (*pb.ServiceAddress, error) {
	key := store.ServiceKey{Namespace: req.Namespace, Name: req.Name}
	given, _ := netip.ParseAddr(req.Address)
	if key.Name == "" {
		d.store.View(func(state *store.State) { key, _ = state.ServiceAt(given) })
	}
	var exists bool
	if err := d.ReadCatalog(func(catalog *discovery.Catalog) { exists = hasService(catalog, key) }); err != nil {
		return nil, addressStatus(err)
	}
	if !exists {
		return nil, status.Error(codes.NotFound, "there is no such service")
	}
	address, err := d.store.GrantServiceAddress(ctx, key, given)
	return &pb.ServiceAddress{Namespace: key.Namespace, Name: key.Name, Address: address.String()}, addressStatus(err)
}

func hasService(catalog *discovery.Catalog, key store.ServiceKey) bool {
	return slices.Contains(catalog.Namespaces(key.Name), key.Namespace)
}

func addressStatus(err error) error {
	if err == nil {
		return nil
	}
	if _, refused := errors.AsType[store.Refusal](err); refused {
		return status.Error(codes.FailedPrecondition, err.Error())
	}
	return status.Error(codes.Unavailable, err.Error())
}

// sweepAddresses frees the addresses of services that have been gone for an interval, until the leadership ends.
func (d *Dispatcher) sweepAddresses() {
	var gone store.Set[store.ServiceKey]
	for loop.Sleep(d.store.Context(), addressSweepInterval) {
		gone = d.freeAddressesStillGone(gone)
	}
}

// freeAddressesStillGone returns the services that are gone now, and have yet to lose their address.
func (d *Dispatcher) freeAddressesStillGone(before store.Set[store.ServiceKey]) store.Set[store.ServiceKey] {
	var keys, due []store.ServiceKey
	d.store.View(func(state *store.State) { keys = state.AddressedServices() })
	if len(keys) == 0 {
		return nil
	}

	gone := store.Set[store.ServiceKey]{}
	// What fails here is done at the next sweep.
	_ = d.ReadCatalog(func(catalog *discovery.Catalog) {
		for _, key := range keys {
			switch {
			case hasService(catalog, key):
			case before.Has(key) && len(due) < maxAddressesFreed:
				due = append(due, key)
			default:
				gone.Add(key)
			}
		}
	})
	_ = d.store.ReleaseServiceAddresses(due)
	return gone
}
