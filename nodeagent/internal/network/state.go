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

// loadState returns an empty state if the node has none, and also with an error.
func (l layout) loadState() (*pb.NetworkState, error) {
	state := &pb.NetworkState{}
	content, err := os.ReadFile(l.stateFile())
	if err == nil {
		err = protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(content, state)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return completed(&pb.NetworkState{}), fmt.Errorf("%s is damaged: %w; drain the node, delete that file, and restart the agent", l.stateFile(), err)
	}
	return completed(state), nil
}

// completed gives a state the key and the maps that it lacks.
func completed(state *pb.NetworkState) *pb.NetworkState {
	if len(state.PrivateKey) != wgtypes.KeyLen {
		key, _ := wgtypes.GeneratePrivateKey() // It only reads crypto/rand, which does not fail.
		state.PrivateKey = key[:]
	}
	state.Attachments = orEmpty(state.Attachments)
	state.Services = orEmpty(state.Services)
	state.Upstreams = orEmpty(state.Upstreams)
	state.Peers = orEmpty(state.Peers)
	return state
}

func orEmpty[V any](m map[string]V) map[string]V {
	if m == nil {
		return map[string]V{}
	}
	return m
}

// saveIf writes the state, if what is on disk is outdated. It holds m.mu only to copy it, so that a slow disk holds up no rule.
func (m *Manager) saveIf(isOutdated func(saved, current *pb.NetworkState) bool) error {
	m.saveMu.Lock()
	defer m.saveMu.Unlock()
	m.mu.Lock()
	var state *pb.NetworkState
	if m.damage == nil && isOutdated(m.saved, m.state) {
		state = proto.CloneOf(m.state)
	}
	m.mu.Unlock()
	if state == nil {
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
		_ = m.saveIf(func(saved, current *pb.NetworkState) bool { return !proto.Equal(saved, current) })
	}
}

// confirmSubnet gets the node its subnet, and tells the leader its key.
func (m *Manager) confirmSubnet(ctx context.Context) error {
	m.mu.Lock()
	public := wgtypes.Key(m.state.PrivateKey).PublicKey()
	asked := &pb.Subnet{Prefix: m.state.Subnet.GetPrefix(), PublicKey: public[:], SparePort: m.state.SparePort}
	m.mu.Unlock()
	grant, err := askLeader(ctx, m.config.Leader, func(leader pb.DispatcherClient) (*pb.SubnetGrant, error) { return leader.GetSubnet(ctx, asked) })
	if err != nil {
		return err
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	own := m.state.Subnet
	hasMoved := own != nil && (own.Prefix != grant.Prefix || own.Range != grant.Range)
	if hasMoved && len(m.state.Attachments) > 0 {
		m.wrongSubnet = fmt.Errorf("the node has the subnet %s, and the cluster has since given it %s; drain the node", own.Prefix, grant.Prefix)
		m.config.Log.Error("the node is cut off from the private network", "cause", m.wrongSubnet)
		return m.wrongSubnet
	}
	m.wrongSubnet = nil
	m.state.Subnet = grant
	if hasMoved {
		return m.takeDownLocked()
	}
	return nil
}
