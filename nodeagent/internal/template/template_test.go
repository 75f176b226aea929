package template

import (
	"context"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jonboulle/clockwork"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/job/constraint"
	"muster/internal/testing/expect"
	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/taskenv"
	"muster/nodeagent/internal/watch"
	"muster/pb"
)

// leader answers every query with one variable, whose item "word" the test sets.
type leader struct {
	pb.UnimplementedDispatcherServer

	mu      sync.Mutex // guards the fields below
	word    string     // while it is empty, the leader is silent
	stream  pb.Dispatcher_WatchServer
	queries []uint64
}

func (l *leader) Watch(stream pb.Dispatcher_WatchServer) error {
	for {
		req, err := stream.Recv()
		if err != nil {
			return err
		}
		l.mu.Lock()
		l.stream = stream
		for id := range req.Add {
			l.queries = append(l.queries, id)
			l.answer(id)
		}
		l.mu.Unlock()
	}
}

func (l *leader) answer(query uint64) {
	if l.word != "" {
		variable := &pb.OpenVariable{Path: "words", Items: map[string]string{"word": l.word}}
		_ = l.stream.Send(&pb.WatchResponse{Answers: []*pb.Answer{{Query: query, Variables: []*pb.OpenVariable{variable}}}})
	}
}

func (l *leader) set(word string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.word = word
	for _, id := range l.queries {
		l.answer(id)
	}
}

// fixture is one task with templates, in a synctest bubble. It is also that task's Target.
type fixture struct {
	t       *testing.T
	clock   *clockwork.FakeClock
	leader  *leader
	config  Config
	task    *Task
	manager *Manager

	mu     sync.Mutex // guards events
	events []string
}

// wordTemplate returns a template that renders the leader's word.
func wordTemplate(mode pb.Template_ChangeMode) *pb.Template {
	return &pb.Template{
		Data:         `{{ with nomadVar "words" }}{{ .word }}{{ end }}`,
		Destination:  "local/word",
		Perms:        "640",
		ChangeMode:   mode,
		ChangeSignal: "SIGHUP",
	}
}

func test(t *testing.T, spec *pb.Template, body func(*fixture)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{t: t, clock: clockwork.NewFakeClock(), leader: &leader{word: "one"}}
		dir := allocdir.For(t.TempDir(), "aa")
		f.config = Config{Notes: dir.Notes("main"), Watch: connect(t, f.leader), Limiter: NewLimiter(), Clock: f.clock, Log: slog.Default()}
		f.manager = NewManager(f.config)
		f.task = &Task{
			AllocID:   "aa",
			Templates: []*pb.Template{spec},
			Env: taskenv.New(taskenv.Params{
				Node:       constraint.Node{Info: &pb.NodeInfo{}},
				Assignment: &pb.Assignment{Alloc: "aa", Placed: &pb.Placed{}},
				Job:        &pb.JobSpec{},
				Group:      &pb.Group{},
				Task:       &pb.Task{Name: "main", Resources: &pb.Resources{}},
			}),
			Dir:          dir.Task("main"),
			Owner:        func() (int, int) { return -1, -1 },
			IsMountPoint: func(string) bool { return false },
		}
		expect.NoError(t, f.task.Dir.Build(allocdir.Access{}))
		body(f)
	})
}

// connect returns a watch client that reaches the leader in memory.
func connect(t *testing.T, l *leader) *watch.Client {
	listener := bufconn.Listen(1 << 16)
	server := grpc.NewServer()
	pb.RegisterDispatcherServer(server, l)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	dial := func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }
	conn, err := grpc.NewClient("passthrough:///leader",
		grpc.WithContextDialer(dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
	expect.NoError(t, err)
	t.Cleanup(func() { conn.Close() })

	client := watch.New(func(context.Context) (*grpc.ClientConn, error) { return conn, nil })
	go client.Run(t.Context())
	return client
}

// start renders the templates, and watches them until stop is called or the test ends.
func (f *fixture) start() (stop func()) {
	expect.NoError(f.t, f.manager.Prepare(f.t.Context(), f.task))
	return f.watch()
}

func (f *fixture) watch() (stop func()) {
	ctx, cancel := context.WithCancel(f.t.Context())
	var watching sync.WaitGroup
	watching.Go(func() { f.manager.Watch(ctx, f.task, f) })
	synctest.Wait()
	return func() {
		cancel()
		watching.Wait()
	}
}

// restartAgent replaces the manager with one that has only its notes.
func (f *fixture) restartAgent() {
	f.manager.Close()
	f.manager = NewManager(f.config)
	f.manager.Restore(len(f.task.Templates))
}

func (f *fixture) advance(d time.Duration) {
	synctest.Wait()
	f.clock.Advance(d)
	synctest.Wait()
}

// change sets the word, and waits until that has been rendered.
func (f *fixture) change(word string) {
	f.leader.set(word)
	f.advance(minQuietTime)
}

func (f *fixture) stat() fs.FileInfo {
	info, err := os.Stat(filepath.Join(f.task.Dir.Own, "local", "word"))
	expect.NoError(f.t, err)
	return info
}

// want checks the file, and what the task has been told since the last call.
func (f *fixture) want(word string, events ...string) {
	f.t.Helper()
	if got, err := f.task.Dir.ReadFile("local/word", 1<<20); got != word {
		f.t.Errorf("the file holds %q (%v), want %q", got, err, word)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if !slices.Equal(f.events, events) {
		f.t.Errorf("the task was told %q, want %q", f.events, events)
	}
	f.events = nil
}

func (f *fixture) record(event string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.events = append(f.events, event)
}

func (f *fixture) Restart(reason string) { f.record("restart: " + reason) }
func (f *fixture) CancelRestart()        { f.record("no restart") }
func (f *fixture) Fail(cause string)     { f.record("fail: " + cause) }
func (f *fixture) Signal(name string)    { f.record(name) }

func (f *fixture) SetWarning(text string) {
	if text != "" {
		f.record("warning: " + text)
	}
}

// Exec plays a script that hangs.
func (f *fixture) Exec(ctx context.Context, _ []string) (int32, error) {
	<-ctx.Done()
	return 137, nil
}

func TestAChangeReplacesTheFileAndSignalsOnce(t *testing.T) {
	test(t, wordTemplate(pb.Template_signal), func(f *fixture) {
		stop := f.start()
		f.want("one")
		before := f.stat()

		f.change("two")
		f.want("two", "no restart", "SIGHUP")
		if after := f.stat(); os.SameFile(before, after) || after.Mode() != 0o640 {
			f.t.Errorf("the file was written in place, or has the mode %s", after.Mode())
		}

		stop()
		f.restartAgent()
		f.watch()
		f.want("two")
	})
}

func TestAMountedFileIsWrittenInPlace(t *testing.T) {
	test(t, wordTemplate(pb.Template_noop), func(f *fixture) {
		f.task.IsMountPoint = func(string) bool { return true }
		f.start()
		before := f.stat()
		f.change("2")
		f.want("2", "no restart")
		if !os.SameFile(before, f.stat()) {
			f.t.Error("the file was replaced, which its mount would not show")
		}
	})
}

func TestARestartIsAskedForAgainByTheNextAgentAndWithdrawnIfTheInputGoesBack(t *testing.T) {
	const restart = "restart: template local/word changed"
	test(t, wordTemplate(pb.Template_restart), func(f *fixture) {
		stop := f.start()
		f.change("two")
		f.want("two", restart)

		stop()
		f.restartAgent()
		f.watch()
		f.want("two", restart)

		f.change("one")
		f.want("one", "no restart")
	})
}

func TestChangesWaitForQuietButNotForEver(t *testing.T) {
	spec := wordTemplate(pb.Template_noop)
	spec.WaitMin = durationpb.New(2 * time.Second)
	spec.WaitMax = durationpb.New(5 * time.Second)
	test(t, spec, func(f *fixture) {
		f.start()
		for i := range 5 {
			f.want("one")
			f.leader.set(fmt.Sprint(i))
			f.advance(time.Second)
		}
		f.want("4", "no restart")
	})
}

func TestAScriptThatHangsFailsItsTask(t *testing.T) {
	spec := wordTemplate(pb.Template_script)
	spec.ChangeScript = &pb.ChangeScript{Command: "reload", Timeout: durationpb.New(time.Minute), FailOnError: true}
	test(t, spec, func(f *fixture) {
		f.start()
		f.change("two")
		f.advance(time.Minute)
		f.want("two", "no restart", "fail: the change_script of template local/word failed: it took longer than 1m")
	})
}

func TestATaskThatHasItsFilesStartsWithoutALeader(t *testing.T) {
	test(t, wordTemplate(pb.Template_restart), func(f *fixture) {
		stop := f.start()
		stop()
		f.leader.set("")
		f.restartAgent()

		prepared := make(chan error, 1)
		go func() { prepared <- f.manager.Prepare(f.t.Context(), f.task) }()
		f.advance(leaderTimeout - 1)
		if len(prepared) > 0 {
			f.t.Error("it did not wait for the leader")
		}
		f.advance(1)
		expect.NoError(f.t, <-prepared)
		f.want("one")
		if f.manager.Static() {
			f.t.Error("it will not watch for the leader's answer")
		}
	})
}

func TestLargeTemplatesTakeTurnsAndHoldNoneWhileTheLeaderIsAway(t *testing.T) {
	spec := wordTemplate(pb.Template_noop)
	spec.Data = `{{ range 40 }}{{ $large := printf "%1000s" "" }}{{ end }}` + spec.Data
	test(t, spec, func(f *fixture) {
		f.leader.set("")
		for range maxLargeRenders {
			f.config.Limiter <- struct{}{}
		}
		small := *f.task
		small.Templates = []*pb.Template{{Data: "text", Destination: "local/small"}}
		other := NewManager(f.config)
		defer other.Close()
		expect.NoError(f.t, other.Prepare(f.t.Context(), &small))

		prepared := make(chan error, 1)
		go func() { prepared <- f.manager.Prepare(f.t.Context(), f.task) }()
		wantTurns := func(when string, want int) {
			synctest.Wait()
			if got := len(f.config.Limiter); got != want {
				f.t.Errorf("%s, %d turns are taken, want %d", when, got, want)
			}
		}
		<-f.config.Limiter
		wantTurns("while it renders", maxLargeRenders)
		f.advance(turnTimeout)
		wantTurns("while it waits for the leader", maxLargeRenders-1)

		f.leader.set("one")
		expect.NoError(f.t, <-prepared)
		f.want("one")
		wantTurns("when it is done", maxLargeRenders-1)
	})
}

func TestTheSetuidBitNeedsAPrivilegedNode(t *testing.T) {
	for allow, want := range map[bool]fs.FileMode{false: 0o755, true: 0o755 | fs.ModeSetuid} {
		test(t, &pb.Template{Data: "text", Destination: "local/word", Perms: "4755"}, func(f *fixture) {
			f.task.AllowSetID = allow
			f.start()
			if got := f.stat().Mode(); got != want || !f.manager.Static() {
				f.t.Errorf("the mode is %s, want %s; static: %t", got, want, f.manager.Static())
			}
		})
	}
}
