package cli

import (
	"cmp"

	"github.com/urfave/cli/v2"

	"muster/pb"
)

func networkCommand() *command {
	return commandGroup("network", "Look at the private network", &command{
		name:    "status",
		args:    "[NODE]",
		summary: "Show each node's subnet and tunnels, and what to open if one is silent",
		example: "muster network status",
		flags:   []cli.Flag{jsonFlag(), dataDirFlag()},
		run:     withQuery(getNetwork, (*invocation).printNetwork),
	})
}

// nodesPerNetworkPage is small, since one node may have a tunnel to every other.
const nodesPerNetworkPage = 50

func getNetwork(in *invocation, c *client) (*pb.GetNetworkResponse, error) {
	req := &pb.GetNetworkRequest{Node: in.arg(0), PageSize: nodesPerNetworkPage}
	var nodes []*pb.NodeNetwork
	for {
		page, err := c.GetNetwork(in.ctx, req)
		if err != nil {
			return nil, err
		}
		nodes = append(nodes, page.Nodes...)
		if page.NextPageToken == "" {
			page.Nodes = nodes
			return page, nil
		}
		req.PageToken = page.NextPageToken
	}
}

func (in *invocation) printNetwork(network *pb.GetNetworkResponse) {
	in.printf("The private network is %s.", network.Range)
	nodes := newTable("NODE", "SUBNET", "ALLOCS", "UDP", "NOTE")
	tunnels := newTable("FROM", "TO", "TUNNEL", "FOR", "SENDS TO")
	for _, n := range network.Nodes {
		note := cmp.Or(n.Unusable, textIf(!n.Connected, "not connected"), textIf(n.Subnet == "", "has had no need of it"))
		nodes.addRow(n.Node, n.Subnet, formatUint(n.Allocs), n.Endpoint, note)
		for _, t := range n.Tunnels {
			tunnels.addRow(n.Node, t.Peer, t.State.String(), formatAge(t.Since), t.Endpoint)
		}
	}
	ports := newTable("CLUSTER PORT", "HOST NETWORK", "NAMESPACE", "JOB")
	for _, p := range network.ClusterPorts {
		ports.addRow(formatUint(p.Number), p.HostNetwork, formatNamespace(p.Namespace), p.Job)
	}
	for _, t := range []*table{nodes, tunnels, ports} {
		t.writeSection(in.stdout)
	}
	for _, n := range network.Nodes {
		in.printWarnings(n.Warnings)
	}
}
