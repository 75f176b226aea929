package control

import (
	"fmt"
	"math/rand/v2"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/internal/testing/expect"
	"muster/pb"
	"muster/store"
)

// fixture fills a leader's store with a cluster that has some of everything, and is the same each time.
type fixture struct {
	*testLeader
	rng  *rand.Rand
	now  time.Time
	jobs []store.JobKey
}

const fixtureNodes = 60

var fixtureNamespaces = []string{"default", "default2", "team"}

func fixtureNode(i int) string { return fmt.Sprint("node-", i) }

func newFixture(l *testLeader) *fixture {
	f := &fixture{testLeader: l, rng: rand.New(rand.NewPCG(1, 2)), now: time.Unix(1e9, 0)}
	for i := range fixtureNodes {
		f.addNode(i)
	}
	for i := range 30 {
		key := store.JobKey{Namespace: fixtureNamespaces[i%3], Name: fmt.Sprint("job-", i/2)}
		f.jobs = append(f.jobs, key)
		switch {
		case i == 0:
			f.addService(key, maxSortedJob) // whose slots have more than one alloc each
		case i%4 == 1:
			f.addBatchJob(key)
		default:
			f.addService(key, f.rng.IntN(20))
		}
		f.addTokenAndVariable(i)
	}
	return f
}

func (f *fixture) tick() time.Time {
	f.now = f.now.Add(time.Second)
	return f.now
}

func (f *fixture) addNode(i int) {
	edit := func(r *pb.NodeRecord) (string, error) {
		r.Id = fmt.Sprintf("abc%03d", i)
		r.State = pb.NodeRecord_ready
		if i%7 == 0 {
			r.State = pb.NodeRecord_down
		}
		r.Info = &pb.NodeInfo{Capacity: &pb.Resources{Cpu: 1000, Memory: 1000}}
		return "joined", nil
	}
	expect.NoError(f.t, f.Store.EditNodes(f.tick(), map[string]store.NodeEdit{fixtureNode(i): edit}))
}

func (f *fixture) addTokenAndVariable(i int) {
	created := f.now.Add(-time.Duration(f.rng.IntN(5)) * time.Hour)
	record := &pb.TokenRecord{Name: fmt.Sprint("token-", i%20), Created: pb.Time(created), Expires: pb.Time(f.tick())}
	_, _, err := f.Store.CreateToken(f.ctx, "", fmt.Sprintf("%04x", f.rng.IntN(1<<16)), record)
	expect.NoError(f.t, err)

	key := store.VariableKey{Namespace: fixtureNamespaces[i%3], Path: fmt.Sprintf("dir%d/%d", i%4, i)}
	edit := func(*store.State, []store.VariableVersion) (store.VariableWrite, error) {
		return store.VariableWrite{Record: &pb.VariableRecord{}}, nil
	}
	_, err = f.Store.PutVariable(f.ctx, key, store.Attribution{Time: f.tick()}, "", edit)
	expect.NoError(f.t, err)
}

func (f *fixture) change(key store.JobKey, build func(*store.Change)) {
	var c *store.Change
	f.Store.View(func(state *store.State) {
		c = state.Change(key, f.tick(), "tester")
		build(c)
	})
	expect.NoError(f.t, f.Store.Commit(c))
}

func (f *fixture) addJob(key store.JobKey, kind pb.JobSpec_Type, count int) {
	group := &pb.Group{Name: "app", Count: uint32(count), Tasks: []*pb.Task{{Name: "main"}}}
	spec := &pb.JobSpec{Type: kind, Priority: uint32(f.rng.IntN(3)), Groups: []*pb.Group{group}}
	f.change(key, func(c *store.Change) {
		_, err := c.Submit("id-"+key.String(), spec, nil)
		expect.NoError(f.t, err)
	})
}

func (f *fixture) addService(key store.JobKey, count int) {
	f.addJob(key, pb.JobSpec_service, count)
	f.fillSlots(key, "", count)
}

// addBatchJob gives a job some runs, and ends about half of them.
func (f *fixture) addBatchJob(key store.JobKey) {
	const count = 4
	f.addJob(key, pb.JobSpec_batch, count)
	for range 8 {
		run := &pb.Run{Trigger: pb.Run_manual, Due: pb.Time(f.now)}
		f.change(key, func(c *store.Change) { c.Launch(run) })
		f.fillSlots(key, run.Id, count)
		if f.rng.IntN(2) == 0 {
			ended := proto.CloneOf(run)
			ended.State = pb.Run_failed
			f.change(key, func(c *store.Change) { c.EndRun(c.State().Run(run.Id), ended) })
		}
	}
}

// fillSlots gives each slot one or two allocs, in any state.
func (f *fixture) fillSlots(key store.JobKey, run string, count int) {
	restarting := []*pb.TaskStatus{{Name: "main", State: pb.TaskStatus_restarting}}
	statuses := []*pb.Status{
		nil,
		{State: pb.Status_running, Health: pb.Status_healthy},
		{State: pb.Status_running, Health: pb.Status_healthy, Tasks: restarting},
		{State: pb.Status_running, Health: pb.Status_unhealthy},
		{State: pb.Status_failed, Cause: "it crashed"},
		{State: pb.Status_complete},
	}
	var placements []store.Placement
	var reports []store.StatusReport
	for index := range uint32(count) {
		for attempt := range 1 + f.rng.Uint32N(2) {
			id, node := fmt.Sprintf("%016x", f.rng.Uint64()), fixtureNode(f.rng.IntN(fixtureNodes))
			placed := &pb.Placed{Group: "app", Run: run, Index: index, Attempt: attempt, Node: node, Cpu: 1, Memory: 2}
			placements = append(placements, store.Placement{Alloc: id, Placed: placed})
			reports = append(reports, store.StatusReport{Node: node, Alloc: id, Status: statuses[f.rng.IntN(len(statuses))]})
		}
	}
	f.change(key, func(c *store.Change) { c.Place = placements })
	expect.NoError(f.t, f.Store.PutStatuses(reports))

	f.change(key, func(c *store.Change) {
		for _, p := range placements {
			ref := store.AllocRefOf(c.State().Alloc(p.Alloc))
			switch f.rng.IntN(10) {
			case 0:
				c.Stop = append(c.Stop, store.Stop{Alloc: ref, Why: pb.Intent_replaced})
			case 1:
				c.Unknown = append(c.Unknown, store.Unknown{Alloc: ref, Until: f.now})
			}
		}
	})
}
