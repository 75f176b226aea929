package network

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/privatefile"
	"muster/pb"
)

// loadState returns an empty state if the node has none.
func (l layout) loadState() (*pb.NetworkState, error) {
	state := &pb.NetworkState{}
	content, err := os.ReadFile(l.stateFile())
	if err == nil {
		err = protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(content, state)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s is damaged: %w; drain the node, and delete that file", l.stateFile(), err)
	}

	if len(state.PrivateKey) != wgtypes.KeyLen {
		key, err := wgtypes.GeneratePrivateKey()
		if err != nil {
			return nil, err
		}
		state.PrivateKey = key[:]
	}
	state.Attachments = orEmpty(state.Attachments)
	state.Services = orEmpty(state.Services)
	state.Peers = orEmpty(state.Peers)
	return state, nil
}

func orEmpty[V any](m map[string]V) map[string]V {
	if m == nil {
		return map[string]V{}
	}
	return m
}

// save writes the state, if it has changed. It holds m.mu only to copy it, so that a slow disk holds up no rule.
func (m *Manager) save() error {
	m.saveMu.Lock()
	defer m.saveMu.Unlock()
	m.mu.Lock()
	state := proto.CloneOf(m.state)
	m.mu.Unlock()
	if proto.Equal(state, m.saved) {
		return nil
	}

	content, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(state)
	if err == nil {
		err = privatefile.Replace(m.layout.stateFile(), content)
	}
	if err == nil {
		m.saved = state
	}
	return err
}

// keepSaved saves what the node learns, until ctx ends. An agent that finds less there learns the rest again.
func (m *Manager) keepSaved(ctx context.Context) {
	for ctx.Err() == nil {
		select {
		case <-m.unsaved:
		case <-ctx.Done():
		}
		_ = m.save()
	}
}

// confirmSubnet gets the node its subnet, and tells the leader its key.
func (m *Manager) confirmSubnet(ctx context.Context) error {
	m.mu.Lock()
	public := wgtypes.Key(m.state.PrivateKey).PublicKey()
	asked := &pb.Subnet{Prefix: m.state.Subnet.GetPrefix(), PublicKey: public[:]}
	m.mu.Unlock()
	grant, err := askLeader(ctx, m.config.Leader, func(leader pb.DispatcherClient) (*pb.SubnetGrant, error) { return leader.GetSubnet(ctx, asked) })
	if err != nil {
		return err
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	if m.state.Subnet != nil && !proto.Equal(m.state.Subnet, grant) {
		err := fmt.Errorf("the node has the subnet %s, and the cluster has given it %s since a restore; "+
			"drain the node, run `muster shutdown`, and delete %s", m.state.Subnet.Prefix, grant.Prefix, m.layout.stateFile())
		m.config.Log.Error("the node is cut off from the private network", "cause", err)
		return err
	}
	m.state.Subnet = grant
	return nil
}
