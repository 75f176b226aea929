package control

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

// This file finds the logs of allocs whose records are gone. Only their nodes know of those, so each node is asked.

const (
	maxNodesAskedAtOnce = 64
	// listLogsTimeout is how long one node has to list its logs.
	listLogsTimeout = 5 * time.Second
)

// idPattern matches what may be the start of an alloc's or a run's id, and is unlikely to be a mistyped name.
var idPattern = regexp.MustCompile(`^[0-9a-f]{4,}$`)

// findEnded returns the ended allocs that match the query and have logs on their nodes, the newest first.
// It leaves out those that the caller may not see, and those that are due to be removed.
// It also names the nodes that have not answered.
func (s *Server) findEnded(ctx context.Context, query *pb.LogQuery) (found []*pb.AllocLog, silent []string) {
	var nodes []string
	s.Store.View(func(state *store.State) {
		for _, n := range state.Nodes() {
			if !n.Online || n.Record.Info.HasFeature(pb.LogSearch) {
				nodes = append(nodes, n.Name)
			}
		}
	})

	var mu sync.Mutex
	var asking errgroup.Group
	asking.SetLimit(maxNodesAskedAtOnce)
	for _, node := range nodes {
		asking.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, listLogsTimeout)
			defer cancel()
			logs, err := s.Dispatcher.ListLogs(ctx, node, query)
			mu.Lock()
			defer mu.Unlock()
			found = append(found, logs...)
			if err != nil {
				silent = append(silent, node)
			}
			return nil
		})
	}
	_ = asking.Wait() // No call returns an error.

	who := caller.Of(ctx)
	s.Store.View(func(state *store.State) {
		found = slices.DeleteFunc(found, func(log *pb.AllocLog) bool {
			expired := time.Since(log.Ended.AsTime()) > state.LogRetention()
			return expired || !who.Reaches(log.Namespace) || !state.HasJob(jobKeyOf(log), log.Placed.JobId)
		})
	})
	slices.SortFunc(found, func(a, b *pb.AllocLog) int { return b.Ended.AsTime().Compare(a.Ended.AsTime()) })
	slices.Sort(silent)
	return found, silent
}

func jobKeyOf(log *pb.AllocLog) store.JobKey {
	return store.JobKey{Namespace: log.Namespace, Name: log.Job}
}

// includeEnded has the call also read the ended allocs that match the query, if they are not on record.
func (r *logReader) includeEnded(ctx context.Context, query *pb.LogQuery) {
	found, silent := r.server.findEnded(ctx, query)
	r.ended = slices.DeleteFunc(found, func(log *pb.AllocLog) bool {
		return !r.filter.Overlaps(log.Placed.Time.AsTime(), log.Ended.AsTime())
	})
	if len(silent) > 0 {
		r.sendNotice(fmt.Sprintf("%s did not answer, so output of ended allocs may be missing", nodesPhrase(silent)))
	}
}

func nodesPhrase(names []string) string {
	if len(names) == 1 {
		return "node " + names[0]
	}
	return "the nodes " + textfmt.JoinFirst(names, 10)
}

// resolveEnded takes a name that the state does not know for the id of an alloc or a run that was on record once.
func (r *logReader) resolveEnded(ctx context.Context, name string) error {
	prefix := strings.ToLower(name)
	found, silent := r.server.findEnded(ctx, &pb.LogQuery{IdPrefix: prefix})
	if len(found) == 0 {
		var retention time.Duration
		r.server.Store.View(func(state *store.State) { retention = state.LogRetention() })
		cause := fmt.Sprintf("have expired, as they do %s after its end or when the disk is short", textfmt.Duration(retention))
		if len(silent) > 0 {
			cause = "are on " + nodesPhrase(silent) + ", with no answer from there, or " + cause
		}
		return status.Errorf(codes.NotFound, "there is no alloc, run or job %q; if that was an alloc or a run, its logs %s", name, cause)
	}

	for _, log := range found {
		alloc, run := log.Alloc, ""
		if !strings.HasPrefix(alloc, prefix) {
			alloc, run = "", log.Placed.Run
		}
		if other := cmp.Or(r.alloc, r.run); other != "" && other != cmp.Or(alloc, run) {
			return status.Errorf(codes.InvalidArgument, "%q is the start of both %s and %s; give more of it", name, other, cmp.Or(alloc, run))
		}
		r.job, r.alloc, r.run = jobKeyOf(log), alloc, run
	}
	r.ended = found
	return nil
}

// addEndedToRound adds the allocs of r.ended that the round has not found on record.
func (r *logReader) addEndedToRound(round *logRound) {
	if len(r.ended) == 0 {
		return
	}
	r.server.Store.View(func(state *store.State) {
		r.mu.Lock()
		defer r.mu.Unlock()
		job := state.Job(r.job)
		for _, log := range r.ended {
			source := r.source(log.Alloc)
			if source.handled || job == nil {
				continue
			}
			if r.reading == maxLogAllocs {
				round.truncated = true
				return
			}
			source.slot = job.SlotName(store.SlotOf(log.Placed))
			source.node = log.Placed.Node
			source.tasks = int(log.Tasks)
			r.request(round, log.Alloc, true)
		}
	})
}
