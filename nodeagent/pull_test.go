package nodeagent

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jonboulle/clockwork"

	"muster/internal/job/constraint"
	"muster/internal/job/hcl"
	"muster/internal/testing/expect"
	"muster/nodeagent/internal/allocrunner"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// scriptedStore is a driver whose pulls end as a test says.
type scriptedStore struct {
	driver.Driver
	driver.ImageStore
	results chan error
}

func (s scriptedStore) ImageSpec(t *pb.Task) *pb.Task { return &pb.Task{Driver: t.Driver} }

func (s scriptedStore) Pull(ctx context.Context, _ *driver.Task, waiting func(string)) error {
	waiting("pulling")
	select {
	case err := <-s.results:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// pullerTest is a puller that has been asked for one pull, inside a synctest bubble.
type pullerTest struct {
	*puller
	t       *testing.T
	request *pb.Pull
	results chan error
}

func testPuller(t *testing.T, test func(*pullerTest)) {
	const text = "job \"web\" {\ngroup \"g\" {\ntask \"t\" {\ndriver = \"docker\"\nconfig { image = \"app:1\" }\n}\n}\n}"
	file, err := hcl.Read("job.hcl", []byte(text), hcl.Inputs{})
	expect.NoError(t, err)

	synctest.Test(t, func(t *testing.T) {
		store := scriptedStore{results: make(chan error)}
		plugin := driver.Plugin{
			Kinds: []driver.Kind{{Name: "docker", Capabilities: driver.Capabilities{Filesystem: driver.ImageFilesystem}}},
			Open:  func(driver.Config) (driver.Driver, error) { return store, nil },
		}
		drivers, err := driver.Registry{plugin}.Open(driver.Config{}, []string{"docker"})
		expect.NoError(t, err)

		var workers sync.WaitGroup
		t.Cleanup(workers.Wait)
		p := newPuller(clockwork.NewRealClock())
		p.config = &allocrunner.Config{Node: constraint.Node{Info: &pb.NodeInfo{}}, Drivers: drivers}
		p.spawn = func(work func(context.Context)) { workers.Go(func() { work(t.Context()) }) }

		request := &pb.Pull{Id: "pull-1", Spec: file.Spec, Group: "g"}
		p.start(request)
		test(&pullerTest{puller: p, t: t, request: request, results: store.results})
	})
}

// expectReport lets a second pass, and checks what the leader would then be told.
func (p *pullerTest) expectReport(state pb.PullStatus_State, cause string) {
	p.t.Helper()
	time.Sleep(time.Second)
	if got := p.takeUnsent(); got == nil || got.State != state || got.Cause != cause {
		p.t.Fatalf("it reports %v, want %s: %s", got, state, cause)
	}
}

func TestAPullFailsAfterItsTriesAndGoesOnTrying(t *testing.T) {
	testPuller(t, func(p *pullerTest) {
		p.expectReport(pb.PullStatus_pulling, "pulling")
		for range pullTries - 1 {
			p.results <- errors.New("no route")
			p.expectReport(pb.PullStatus_pulling, "no route; trying again")
		}
		p.results <- errors.New("no route")
		p.expectReport(pb.PullStatus_failed, "no route")

		p.results <- nil
		p.expectReport(pb.PullStatus_pulled, "")
	})
}

func TestARefusedPullFailsAtOnce(t *testing.T) {
	testPuller(t, func(p *pullerTest) {
		p.results <- driver.RefusedError{Err: errors.New("no such tag")}
		p.expectReport(pb.PullStatus_failed, "no such tag")
	})
}

func TestAPullWaitsAWhileForTheNextSession(t *testing.T) {
	testPuller(t, func(p *pullerTest) {
		p.sessionEnded()
		p.results <- nil
		p.expectReport(pb.PullStatus_pulled, "")

		// The next leader gets the answer with no second pull, and its request holds.
		p.start(p.request)
		time.Sleep(2 * pullLinger)
		p.expectReport(pb.PullStatus_pulled, "")

		p.sessionEnded()
		time.Sleep(pullLinger + time.Second)
		if p.has(p.request.Id) {
			p.t.Error("a pull that no leader asks for keeps its images")
		}
	})
}
