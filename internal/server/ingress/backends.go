package ingress

import (
	"context"
	"net"
	"net/netip"
	"strconv"

	"muster/internal/discovery"
	"muster/pb"
	"muster/store"
)

// followBackends keeps the hub's backends those of the catalog, until ctx ends. Its first update makes the table whole.
func (s *Server) followBackends(ctx context.Context) {
	watcher := s.NewWatcher()
	defer watcher.Close()
	// Each of the watcher's errors says that the leadership has ended.
	if watcher.Subscribe(map[uint64]discovery.Query{1: {Topic: discovery.IngressTopic}}) != nil {
		return
	}
	for {
		select {
		case <-watcher.Ready():
		case <-ctx.Done():
			return
		}
		updates, err := watcher.Next()
		if err != nil {
			return
		}
		for _, u := range updates {
			update := &pb.IngressUpdate{Ends: !u.Answer.Diff, GoneBackends: u.Answer.Gone}
			s.Store.View(func(state *store.State) {
				for _, instance := range u.Answer.Instances {
					update.Backends = append(update.Backends, backendOf(instance, state.Node(instance.NodeName)))
				}
			})
			s.hub.Apply(update)
			watcher.Ack()
			if update.Ends {
				close(s.isWhole)
			}
		}
	}
}

// backendOf takes nil for a node that has gone.
func backendOf(instance *pb.Instance, node *store.Node) *pb.Backend {
	backend := &pb.Backend{
		Id:        instance.Id,
		Namespace: instance.Namespace,
		Ingress:   instance.Ingress,
		Healthy:   instance.Healthy,
		Canary:    instance.Canary,
	}
	join := func(host string, port uint32) string { return net.JoinHostPort(host, strconv.Itoa(int(port))) }
	if instance.PrivateAddress != "" {
		backend.PrivateAddress = join(instance.PrivateAddress, instance.PrivatePort)
	}
	if instance.Address == instance.PrivateAddress || instance.Unpublished {
		return backend
	}

	backend.Address = join(instance.Address, instance.Port)
	// A node that others reach on the loopback shares its machine with them.
	isOnOwnLoopback := isLoopback(instance.Address) && (node == nil || !isLoopback(node.Record.Info.HostIn("")))
	if isOnEnginesNetwork := instance.PrivatePort == 0; isOnEnginesNetwork || isOnOwnLoopback {
		backend.OnlyOn = instance.NodeName
	}
	return backend
}

func isLoopback(host string) bool {
	ip, _ := netip.ParseAddr(host)
	return ip.IsLoopback() || host == "localhost"
}
