package nodeagent

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/base/loop"
	"muster/nodeagent/internal/proxy"
	"muster/pb"
)

const (
	// electionTimeout is how long a host that is going down waits for a leader to ask about the ingress's requests.
	electionTimeout = 5 * time.Second
	askAgainPause   = 50 * time.Millisecond
)

// startIngress starts the node's proxy or takes it over, and says so in the node's description.
func (a *agent) startIngress() (err error) {
	// An agent that only stops the tasks is given no settings. The proxy serves on until they have stopped.
	select {
	case <-a.Shutdown:
		return nil
	default:
	}

	a.ingress, err = proxy.Start(proxy.Config{
		Settings:           a.Ingress,
		DataDir:            a.DataDir,
		Node:               a.Name,
		HasNetwork:         a.Info.HasPrivateNetwork(),
		Secret:             a.Secret,
		Leader:             a.Leader,
		OnPrivateAddresses: a.network.SetIngressTargets,
		Log:                a.Log,
	})
	if !a.Ingress.IsOn() {
		a.network.SetIngressTargets(nil)
	}
	for name, address := range map[string]string{pb.IngressHTTPAttribute: a.Ingress.HTTP, pb.IngressHTTPSAttribute: a.Ingress.HTTPS} {
		if address != "" {
			a.Info.Attributes[name] = address
		}
	}
	return err
}

// AwaitRequests asks each leader in turn, and waits for one. A host that is going down gives up soon, since all the others may be too.
func (h runnerHost) AwaitRequests(ctx context.Context, barrier *pb.Barrier) {
	ctx, cancel := context.WithTimeout(ctx, barrier.Timeout.AsDuration())
	defer cancel()
	for {
		election, cancel := context.WithTimeout(ctx, electionTimeout)
		conn, err := h.agent.Leader(election)
		cancel()
		if err != nil {
			select {
			case <-h.agent.Shutdown:
				return
			case <-ctx.Done():
				return
			case <-time.After(askAgainPause):
				continue
			}
		}
		_, err = pb.NewIngressFeedClient(conn).AwaitRequests(ctx, barrier)
		isPassing := status.Code(err) == codes.Unavailable || status.Code(err) == codes.Canceled
		if !isPassing || !loop.Sleep(ctx, askAgainPause) {
			return
		}
	}
}
