package proxy

import (
	"context"
	"crypto/sha256"
	"maps"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"muster/internal/auth/keyring"
	"muster/internal/base/loop"
	"muster/internal/base/privatefile"
	"muster/pb"
)

// This file gets the table from the leader, and keeps a copy for a start with no leader.

const (
	reconnectPause = 100 * time.Millisecond
	// savePause is the least time between two writes of the copy.
	savePause = 2 * time.Second
	// tableItem is the name under which the copy is sealed, and that of its one item.
	tableItem = "ingress"
)

// followLeader keeps a stream to the leader open until ctx ends. The node's session reports what fails.
func (s *Supervisor) followLeader(ctx context.Context) {
	for ctx.Err() == nil {
		s.streamFromLeader(ctx)
		loop.Sleep(ctx, reconnectPause)
	}
}

func (s *Supervisor) streamFromLeader(ctx context.Context) {
	leader, err := s.config.Leader(ctx)
	if err != nil {
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	var workers sync.WaitGroup
	defer workers.Wait()
	defer cancel()
	stream, err := pb.NewIngressFeedClient(leader).Follow(ctx, anySize)
	if err != nil {
		return
	}

	passed := make(chan uint64)
	workers.Go(func() {
		defer cancel()
		s.sendReports(ctx, stream, passed)
	})
	for {
		update, err := stream.Recv()
		if err != nil {
			return
		}
		s.mu.Lock()
		s.heardLeader = true
		s.applyLocked(update)
		s.mu.Unlock()
		for _, barrier := range update.Barriers {
			workers.Go(func() {
				if s.hub.Await(ctx, barrier.Backends, barrier.Timeout.AsDuration(), s.expectedProxies) {
					send(ctx, passed, barrier.Id)
				}
			})
		}
	}
}

func send[T any](ctx context.Context, to chan<- T, value T) {
	select {
	case to <- value:
	case <-ctx.Done():
	}
}

// expectedProxies names those that follow. While one may run that has yet to call, there is also a name that none will pass under.
func (s *Supervisor) expectedProxies() []string {
	names := s.hub.Followers()
	if time.Since(s.startedAt) < absenceTimeout || (len(names) == 0 && s.layout.process().Runs()) {
		return append(names, "")
	}
	return names
}

func (s *Supervisor) sendReports(ctx context.Context, stream pb.IngressFeed_FollowClient, passed <-chan uint64) {
	for {
		report := &pb.IngressReport{}
		select {
		case id := <-passed:
			report.Passed = []uint64{id}
		case report.Traffic = <-s.traffic:
		case <-ctx.Done():
			return
		}
		if stream.Send(report) != nil {
			return
		}
	}
}

func (s *Supervisor) applyLocked(update *pb.IngressUpdate) {
	changes := s.hub.Apply(update)
	if !s.hub.IsWhole() {
		return
	}
	if update.Ends || len(changes.Backends)+len(changes.GoneBackends) > 0 {
		s.config.OnPrivateAddresses(s.privateAddressesLocked(time.Now()))
	}
	if update.Ends {
		loop.Notify(s.proxiesChanged)
	}
	if update.Ends || proto.Size(changes) > 0 {
		loop.Notify(s.unsaved)
	}
}

// privateAddressesLocked also returns those of backends that have gone, for as long as they could have a request.
func (s *Supervisor) privateAddressesLocked(now time.Time) []netip.Addr {
	for address, goneAt := range s.privateAddresses {
		if goneAt.IsZero() {
			s.privateAddresses[address] = now
		} else if now.Sub(goneAt) > pb.MaxDrainTimeout {
			delete(s.privateAddresses, address)
		}
	}
	for _, backend := range s.hub.Backends() {
		if address, err := netip.ParseAddrPort(backend.PrivateAddress); err == nil && s.config.HasNetwork {
			s.privateAddresses[address.Addr()] = time.Time{}
		}
	}
	return slices.Collect(maps.Keys(s.privateAddresses))
}

func (s *Supervisor) tableKey() keyring.Key {
	key := sha256.Sum256(append([]byte("the ingress's table\x00"), s.config.Secret...))
	return key[:]
}

// loadTable gives the hub the copy, unless it has something newer. A copy that cannot be read is as none.
func (s *Supervisor) loadTable() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.heardLeader {
		return
	}
	sealed, _ := os.ReadFile(s.layout.tableFile())
	items, _ := s.tableKey().Open(tableItem, sealed)
	table := &pb.IngressUpdate{}
	if (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal([]byte(items[tableItem]), table) == nil {
		s.applyLocked(table)
	}
}

// keepTableSaved writes the copy after each change, until ctx ends. What cannot be written is written with the next.
func (s *Supervisor) keepTableSaved(ctx context.Context) {
	for {
		select {
		case <-s.unsaved:
		case <-ctx.Done():
			if len(s.unsaved) == 0 {
				return
			}
			<-s.unsaved
		}
		began := time.Now()
		text, err := protojson.Marshal(&pb.IngressUpdate{Begins: true, Ends: true, Sites: s.hub.Sites(), Backends: s.hub.Backends()})
		var sealed []byte
		if err == nil {
			sealed, err = s.tableKey().Seal(tableItem, map[string]string{tableItem: string(text)})
		}
		if err == nil {
			_ = privatefile.Replace(s.layout.tableFile(), sealed)
		}
		loop.Sleep(ctx, max(savePause, 100*time.Since(began)))
	}
}
