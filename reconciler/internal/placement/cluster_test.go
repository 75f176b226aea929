package placement

import (
	"fmt"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"pgregory.net/rapid"

	"muster/internal/job/hcl"
	"muster/pb"
	"muster/store"
)

const (
	// nodeCPU is what each node of a random cluster has, and allocCPU what each alloc takes.
	nodeCPU  = 10_000
	allocCPU = 100
	// defaultPriority is that of the jobs which submit makes.
	defaultPriority = 50
)

var testTime = time.Unix(1, 0)

func must(t *rapid.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// submit adds a job with one group, to whose block groupHCL is added, and returns
// that group's request.
func submit(t *rapid.T, m *store.Memory, name string, count int, memory uint32, groupHCL string) *Request {
	text := fmt.Appendf(nil, `job %q {
		group "g" {
			count = %d
			%s
			task "t" {
				driver = "raw_exec"
				config { command = "x" }
				resources {
					cpu    = %d
					memory = %d
				}
			}
		}
	}`, name, count, groupHCL, allocCPU, memory)
	file, err := hcl.Read("job.hcl", text, hcl.Inputs{})
	must(t, err)

	c := m.Change(store.JobKey{Namespace: file.Spec.Namespace, Name: name}, testTime, "")
	_, err = c.Submit(name, file.Spec, nil)
	must(t, err)
	must(t, m.Commit(c))

	job := m.Job(c.Key)
	return NewRequest(m.State, job, job.Current(), "g")
}

func addNode(t *rapid.T, m *store.Memory, name string, state pb.NodeRecord_State, cordoned bool, info *pb.NodeInfo) {
	must(t, m.EditNodes(testTime, map[string]store.NodeEdit{name: func(r *pb.NodeRecord) (string, error) {
		r.Id = name
		r.State = state
		r.Cordoned = cordoned
		r.Info = info
		return "", nil
	}}))
}

// randomCluster returns a store whose nodes are partly filled with the allocs of another
// job, and a model of it.
func randomCluster(t *rapid.T) (*store.Memory, *model) {
	m := store.NewMemory()
	other := submit(t, m, "other", 1, 100, "").Job
	c := m.Change(other.Key, testTime, "")

	var allocs []modelAlloc
	for i := range rapid.IntRange(1, 12).Draw(t, "nodes") {
		node := fmt.Sprint("n", i)
		memory := addRandomNode(t, m, node)
		allocs = append(allocs, randomAllocs(t, node, memory)...)
	}
	for i, a := range allocs {
		placed := &pb.Placed{Group: "g", Index: uint32(i), Node: a.node, Cpu: allocCPU, Memory: a.memory, Priority: a.priority}
		if a.holdsPort {
			placed.Ports = map[string]uint32{"p": 80}
		}
		c.Place = append(c.Place, store.Placement{Alloc: a.id, Placed: placed})
	}
	must(t, m.Commit(c))
	return m, &model{nodes: m.Nodes(), allocs: allocs}
}

// addRandomNode adds a node in one of three racks, which is sometimes cordoned or offline. It
// returns the node's memory.
func addRandomNode(t *rapid.T, m *store.Memory, name string) uint32 {
	memory := rapid.SampledFrom([]uint32{500, 1000, 2000}).Draw(t, "capacity")
	cordoned := rapid.IntRange(0, 9).Draw(t, "cordoned") == 9
	addNode(t, m, name, pb.NodeRecord_ready, cordoned, &pb.NodeInfo{
		Labels:   map[string]string{"rack": rapid.SampledFrom([]string{"r1", "r2", "r3"}).Draw(t, "rack")},
		Drivers:  []string{"raw_exec"},
		Capacity: &pb.Resources{Cpu: nodeCPU, Memory: memory},
		Timeout:  durationpb.New(time.Second),
	})

	offline := rapid.IntRange(0, 9).Draw(t, "offline") == 9
	m.Note(store.NoteOnline(!offline, name))
	return memory
}

// randomAllocs returns allocs that fit on a node together. The first may hold port 80.
func randomAllocs(t *rapid.T, node string, freeMemory uint32) []modelAlloc {
	var allocs []modelAlloc
	for i := range rapid.IntRange(0, 5).Draw(t, "allocs") {
		a := modelAlloc{
			id:        fmt.Sprint(node, "-", i),
			node:      node,
			holdsPort: i == 0 && rapid.Bool().Draw(t, "holds the port"),
			memory:    min(freeMemory, rapid.SampledFrom([]uint32{100, 250, 600}).Draw(t, "holds")),
			priority:  rapid.SampledFrom([]uint32{10, 40, 41, 70}).Draw(t, "priority"),
		}
		freeMemory -= a.memory
		allocs = append(allocs, a)
	}
	return allocs
}
