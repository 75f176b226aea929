package store

import (
	"context"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// NodeEdit changes a copy of a node's record, which is empty if the node is new.
// It returns the event to log, if there is one. It may be called more than once.
type NodeEdit func(*pb.NodeRecord) (event string, err error)

// EditNodes applies edits, by node name, in one transaction. A record that comes
// out the same is not written, unless it is among NodesToRewrite.
func (s *Store) EditNodes(now time.Time, edits map[string]NodeEdit) error {
	return s.update(s.ctx, func(state *State, t *txn) error {
		return state.editNodes(t, Act{Attribution: Attribution{Time: now}}, edits)
	})
}

// EditNode is EditNodes for one node, and for a person, who may go away. Its event goes to the audit.
func (s *Store) EditNode(ctx context.Context, who Attribution, name string, edit NodeEdit) error {
	return s.update(ctx, func(state *State, t *txn) error {
		return state.editNodes(t, Act{Attribution: who, Class: AuditChanges}, map[string]NodeEdit{name: edit})
	})
}

// JoinNode is EditNode for a node that joins. Thousands may at once, so their events are a class of their own.
func (s *Store) JoinNode(who Attribution, name string, edit NodeEdit) error {
	return s.update(s.ctx, func(state *State, t *txn) error {
		return state.editNodes(t, Act{Attribution: who, Class: AuditJoins}, map[string]NodeEdit{name: edit})
	})
}

// editNodes takes an act that has yet to get its kind and its message.
func (s *State) editNodes(t *txn, act Act, edits map[string]NodeEdit) error {
	withholds := sync.OnceValue(s.withholdsAny)
	for _, name := range sortedKeys(edits) {
		n := s.Node(name)
		if n == nil {
			n = &Node{Record: &pb.NodeRecord{}}
		}
		record := proto.CloneOf(n.Record)
		message, err := edits[name](record)
		if err != nil {
			return err
		}
		if proto.Equal(record, n.Record) && (!s.partialNodes.Has(name) || withholds()) {
			continue
		}

		key := nodeKey(name)
		t.require(key, n.revision)
		t.put(key, record)
		switch {
		case message == "":
		case act.By != "":
			act.Kind, act.Message = pb.Event_node, message
			s.audit(t, Subject{history: nodeHistory(name)}, act)
		default:
			t.log(nodeHistory(name), n.Events, act.Time, &pb.Event{Time: pb.Time(act.Time), Kind: pb.Event_node, Message: message})
		}
	}
	return nil
}
