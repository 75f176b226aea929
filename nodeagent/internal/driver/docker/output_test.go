package docker

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/client"

	"muster/internal/testing/expect"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// engineLog writes files as the engine does, and serves their messages as its API does.
type engineLog struct {
	t        *testing.T
	path     string
	rotation rotation
	random   *rand.Rand
	now      time.Time

	size    int64       // of the newest file
	files   [][]message // with the oldest first
	written [2]string   // all the output there has been
	lines   int
}

func (l *engineLog) add(m message) {
	if l.size >= l.rotation.size {
		for n := l.rotation.files - 1; n > 1; n-- {
			_ = os.Rename(fmt.Sprint(l.path, ".", n-1), fmt.Sprint(l.path, ".", n)) // There may be none yet.
		}
		expect.NoError(l.t, os.Rename(l.path, l.path+".1"))
		l.files = append(l.files[max(0, len(l.files)+1-l.rotation.files):], nil)
		l.size = 0
	}
	text, _ := json.Marshal(string(m.text))
	stream := []string{"stdout", "stderr"}[m.streamIndex()]
	l.appendRaw(fmt.Sprintf(`{"log":%s,"stream":%q,"time":%q}`+"\n", text, stream, stamp(m)))
	l.files[len(l.files)-1] = append(l.files[len(l.files)-1], m)
	l.written[m.streamIndex()] += string(m.text)
}

func stamp(m message) string { return time.Unix(0, m.time).UTC().Format(time.RFC3339Nano) }

func (l *engineLog) appendRaw(text string) {
	file, err := os.OpenFile(l.path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	expect.NoError(l.t, err)
	defer file.Close()
	_, err = file.WriteString(text)
	expect.NoError(l.t, err)
	l.size += int64(len(text))
}

// print adds lines. Some share a time, some need escapes, and some come in pieces.
func (l *engineLog) print(count int) {
	for range count {
		l.lines++
		l.now = l.now.Add(time.Duration(l.random.IntN(3)))
		m := message{stderr: l.random.IntN(4) == 0, time: l.now.UnixNano()}
		for l.random.IntN(8) == 0 {
			m.text = []byte("piece ")
			l.add(m)
		}
		m.text = fmt.Append(nil, l.lines, []string{"", " é", ` "\n",`, "\t<"}[l.random.IntN(4)], "\n")
		l.add(m)
	}
}

func (l *engineLog) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	messages := slices.Concat(l.files...)
	if tail, err := strconv.Atoi(r.FormValue("tail")); err == nil {
		messages = messages[max(0, len(messages)-tail):]
	}
	for _, m := range messages {
		frame := stamp(m) + " " + string(m.text)
		header := binary.BigEndian.AppendUint32([]byte{byte(1 + m.streamIndex()), 0, 0, 0}, uint32(len(frame)))
		_, _ = w.Write(append(header, frame...))
	}
}

// copyRig is an engine's log, and a succession of agents that copy it.
type copyRig struct {
	*engineLog
	attempt *attempt
	byAPI   bool
	outages outages

	copy func() error
	stop func()
}

func newCopyRig(t *testing.T, seed uint64, byAPI bool) *copyRig {
	dir := t.TempDir()
	expect.NoError(t, os.Mkdir(stateDir(dir), 0o700))
	log := &engineLog{
		t: t, path: filepath.Join(t.TempDir(), "json.log"), rotation: rotation{files: 3, size: 10_000},
		random: rand.New(rand.NewPCG(seed, 0)), now: time.Unix(1e9, 0), files: make([][]message, 1),
	}
	server := httptest.NewServer(log)
	t.Cleanup(server.Close)
	engine, err := client.New(client.WithHost("tcp://"+server.Listener.Addr().String()), client.WithAPIVersion(client.MaxAPIVersion))
	expect.NoError(t, err)

	a := &attempt{Driver: &Driver{config: driver.Config{DataDir: dir}}, key: driver.Key{Alloc: "aa", Task: "main"}}
	a.connection.Store(&connection{client: engine})
	a.record.Store(&pb.Container{Id: "c", Process: &pb.Process{LogDir: dir, Logs: &pb.Logs{MaxFiles: 10, MaxFileSize: 1}}})
	r := &copyRig{engineLog: log, attempt: a, byAPI: byAPI, stop: func() {}}
	t.Cleanup(func() { r.stop() })
	r.restart()
	return r
}

// restart replaces the agent.
func (r *copyRig) restart() {
	r.stop()
	o, files := r.attempt.openOutput(container.InspectResponse{}), &logFiles{path: r.path, rotation: r.rotation}
	o.outages = func() outages { return r.outages }
	if r.byAPI {
		source := newAPISource(o, r.attempt, false, r.rotation)
		r.copy = func() error { return source.copy(r.t.Context()) }
	} else {
		source := newFileSource(o, files, nil)
		r.copy = func() error { return source.copy(r.t.Context()) }
	}
	r.stop = func() {
		files.close()
		o.streams[0].log.Suspend()
		o.streams[1].log.Suspend()
		o.checkpointFile.Close()
	}
}

func (r *copyRig) printAndCopy(lines int) {
	r.t.Helper()
	r.print(lines)
	expect.NoError(r.t, r.copy())
}

func (r *copyRig) logPath(stream int) string {
	return filepath.Join(r.attempt.config.DataDir, []string{"main.stdout.0", "main.stderr.0"}[stream])
}

func (r *copyRig) log(stream int) string {
	text, _ := os.ReadFile(r.logPath(stream))
	return string(text)
}

func (r *copyRig) expectAll() {
	r.t.Helper()
	for stream, want := range r.written {
		if got := r.log(stream); got != want {
			r.t.Fatalf("stream %d has\n%s\nwant\n%s", stream, got, want)
		}
	}
}

// expectGap checks that a log has the start of the output, one note, and the end of the output.
func (r *copyRig) expectGap(stream int, reason string) {
	r.t.Helper()
	before, after, marked := strings.Cut(r.log(stream), "[muster: "+reason+"]\n")
	want := r.written[stream]
	whole := strings.HasPrefix(want, strings.TrimSuffix(before, "\n")) && strings.HasSuffix(want, after)
	if !marked || !whole || after == "" || len(before)+len(after) > len(want) {
		r.t.Fatalf("stream %d has\n%s", stream, r.log(stream))
	}
}

func forEachSource(t *testing.T, test func(*copyRig)) {
	for name, byAPI := range map[string]bool{"files": false, "API": true} {
		for seed := range uint64(5) {
			t.Run(fmt.Sprint(name, "/", seed), func(t *testing.T) { test(newCopyRig(t, seed, byAPI)) })
		}
	}
}

func TestOutputIsCopiedOnceOverRotationsAndRestarts(t *testing.T) {
	forEachSource(t, func(r *copyRig) {
		for range 30 {
			r.printAndCopy(r.random.IntN(170))
			if r.random.IntN(3) == 0 {
				r.restart()
			}
		}
		r.expectAll()
	})
}

// The agent dies in the middle of a write, and the checkpoint is one from before.
func TestOutputIsCopiedOnceIfTheAgentDiesBeforeItsCheckpoint(t *testing.T) {
	for seed := range uint64(5) {
		r := newCopyRig(t, seed, false)
		for range 20 {
			saved, err := os.ReadFile(r.attempt.checkpointPath())
			expect.NoError(t, err)
			before := len(r.log(0))
			r.printAndCopy(r.random.IntN(60))
			expect.NoError(t, os.WriteFile(r.attempt.checkpointPath(), saved, 0o600))
			expect.NoError(t, os.Truncate(r.logPath(0), int64(before+r.random.IntN(1+len(r.log(0))-before))))
			r.restart()
			r.printAndCopy(r.random.IntN(60))
		}
		r.expectAll()
	}
}

// A checkpoint that has only times is also what an agent finds that follows one of the last release.
func TestOutputIsCopiedOnceIfAgentsReadItInDifferentWays(t *testing.T) {
	forEachSource(t, func(r *copyRig) {
		for range 10 {
			r.printAndCopy(r.random.IntN(100))
			r.now = r.now.Add(time.Microsecond)
			r.byAPI = !r.byAPI
			r.restart()
		}
		r.expectAll()
	})
}

func TestOutputIsCopiedOnceIfTheClockIsSetBack(t *testing.T) {
	forEachSource(t, func(r *copyRig) {
		r.printAndCopy(1)
		r.now = r.now.Add(time.Hour)
		r.printAndCopy(20)
		r.now = r.now.Add(-time.Minute)
		for range 5 {
			r.printAndCopy(10)
		}
		r.expectAll()
	})
}

func TestOutputThatTheEngineDiscardsLeavesAMark(t *testing.T) {
	for name, story := range map[string]struct {
		first   int
		restart bool
	}{
		"behind":              {first: 50},
		"down":                {first: 50, restart: true},
		"down from the start": {restart: true},
	} {
		t.Run(name, func(t *testing.T) {
			forEachSource(t, func(r *copyRig) {
				r.printAndCopy(story.first)
				r.print(1000)
				if story.restart {
					r.restart()
				}
				r.printAndCopy(0)
				r.restart()
				r.printAndCopy(10)
				r.expectGap(0, gapDiscarded)
				if story.first > 0 {
					r.expectGap(1, gapDiscarded)
				}
			})
		})
	}
}

func TestALogThatAPowerCutHasShortenedGetsAMark(t *testing.T) {
	forEachSource(t, func(r *copyRig) {
		r.printAndCopy(50)
		expect.NoError(r.t, os.Truncate(r.logPath(0), 20))
		r.restart()
		r.printAndCopy(50)
		r.expectGap(0, gapUnsynced)
	})
}

func TestDamageToTheEnginesFilesLeavesAMark(t *testing.T) {
	for _, damage := range []string{"\n", `{"log":"tor`, strings.Repeat("\x00", 100_000), "{}\n", `{"log":"x\`} {
		r := newCopyRig(t, 0, false)
		r.rotation.size = 1 << 20
		r.printAndCopy(20)
		r.appendRaw(damage)
		r.printAndCopy(0)
		r.print(1)
		r.printAndCopy(20)
		r.expectGap(0, gapDamaged)
	}
}

// A full disk may cut a record at any byte, also the first of a file, and may do so again before the line is ended.
func TestARecordThatAFullDiskHasTornIsMarkedAndTheNextIsKept(t *testing.T) {
	const record = `{"log":"lost\n","stream":"stdout","time":"2001-09-09T01:46:40Z"}`
	for cut := 1; cut <= len(record); cut++ {
		r := newCopyRig(t, 0, false)
		var want string
		for i, text := range []string{"plain\n", `{"log":"quoted"}` + "\n", "plain again\n"} {
			r.appendRaw(strings.Repeat(record[:cut], 1+i/2))
			expect.NoError(t, r.copy())
			r.add(message{time: r.now.UnixNano(), text: []byte(text)})
			expect.NoError(t, r.copy())
			r.restart()
			want += "[muster: " + gapDamaged + "]\n" + text
		}
		expect.NoError(t, r.copy())
		if got := r.log(0); got != want {
			t.Fatalf("after %s the log has\n%s\nwant\n%s", record[:cut], got, want)
		}
	}
}

func TestAnEngineThatHasStoppedLeavesOneMark(t *testing.T) {
	for _, restart := range []bool{false, true} {
		forEachSource(t, func(r *copyRig) {
			r.printAndCopy(50)
			before := r.written[0]
			r.outages.stops = []int64{r.now.Add(time.Second).UnixNano()}
			r.now = r.now.Add(2 * time.Second)
			if restart {
				r.restart()
			}
			r.printAndCopy(50)
			r.now = r.now.Add(time.Second)
			r.restart()
			r.printAndCopy(50)

			want := before + "[muster: " + gapEngineStopped + "]\n" + strings.TrimPrefix(r.written[0], before)
			if got := r.log(0); got != want {
				r.t.Fatalf("the log has\n%s\nwant\n%s", got, want)
			}
		})
	}
}

// Within a block, a full disk would have taken the start of the next record.
func TestADiskThatFillsExactlyBetweenTwoRecordsLeavesAMark(t *testing.T) {
	const overhead = len(`{"log":"\n","stream":"stdout","time":"2001-09-09T01:46:40Z"}` + "\n")
	for size, note := range map[int]string{4096: "[muster: " + gapEngineFull + "]\n", 4000: ""} {
		r := newCopyRig(t, 0, false)
		first := strings.Repeat("x", size-overhead) + "\n"
		r.add(message{time: r.now.UnixNano(), text: []byte(first)})
		expect.NoError(t, r.copy())
		r.outages.lastFull = r.now.Add(time.Second).UnixNano()
		r.add(message{time: r.now.Add(2 * time.Second).UnixNano(), text: []byte("next\n")})
		expect.NoError(t, r.copy())
		if got := strings.TrimPrefix(r.log(0), first); got != note+"next\n" {
			t.Errorf("after %d bytes the log has %q", size, got)
		}
	}
}

func TestAnEngineThatRefusesToTellItsEventsHasNotStopped(t *testing.T) {
	const transcript = "HTTP/1.0 403 Forbidden\n\nhangup 1\nHTTP/1.0 200 OK\n\n{}\nhangup 2\nhangup 3\nHTTP/1.0 200 OK\n"
	if stops := engineStops([]byte(transcript)); !slices.Equal(stops, []int64{2}) {
		t.Errorf("the engine has stopped at %v", stops)
	}
}
