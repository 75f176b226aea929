package docker

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"os"
	"path/filepath"

	"github.com/moby/moby/api/types/container"

	"muster/nodeagent/internal/tasklog"
	"muster/pb"
)

// The engine keeps a container's output as messages with timestamps, and the agent copies them to
// the task's logs. It never copies from the engine's follower, which repeats and drops messages when
// it rotates its files. It reads those files where it can, and otherwise asks for what they hold.
//
// A checkpoint pairs a place in the engine's log with the places where the task's logs ended then.
// However an agent ends, the next one reads on from the first, and skips as many bytes as follow the others.

// The reasons for a gap, as the task's logs give them.
const (
	gapDiscarded = "output may have been dropped here, because the Docker engine discarded it before it was copied"
	gapDamaged   = "output was dropped here, because the Docker engine's copy of it is damaged or cannot be read"
	gapUnsynced  = "output was dropped here, because the host stopped before it was on disk"
)

// message is a line of output, or a piece of a long one.
type message struct {
	stderr bool
	time   int64 // in Unix nanoseconds
	text   []byte
}

// streamIndex returns the place of a message's stream in the arrays that have one element for each.
func (m message) streamIndex() int {
	if m.stderr {
		return 1
	}
	return 0
}

func (m message) endsLine() bool { return bytes.HasSuffix(m.text, []byte{'\n'}) }

// checkpoint is written in place with no fsync, since a crash of the machine takes the end of the logs as well.
// Its binary form is on disk, where the file may end before Cursor.
type checkpoint struct {
	Streams [2]streamCheckpoint // for stdout and stderr
	// HasCursor is set if the place in the engine's log is Cursor, and not each stream's Time.
	HasCursor bool
	Cursor    cursor
}

// streamCheckpoint says that the messages from before Time are those before Position.
type streamCheckpoint struct {
	Time     int64 // in Unix nanoseconds, or zero before the first message
	Position tasklog.Position
}

// latest returns the time that the further of the two streams has reached.
func (c *checkpoint) latest() int64 { return max(c.Streams[0].Time, c.Streams[1].Time) }

// outputSource is a way to read the engine's log of one container into its output.
type outputSource interface {
	// follow copies output as it comes, until ctx ends.
	follow(ctx context.Context)
	// finish copies the rest of an ended container's output, unless ctx ends.
	finish(ctx context.Context)
}

// output is the logs of one container, and how far they have got.
type output struct {
	streams        [2]*logStream
	checkpoint     checkpoint
	checkpointFile *os.File

	outages   func() outages
	lastRead  int64 // the time of the last message that was read
	gapMarked bool  // a gap has been marked since that message
}

// logStream is one of a container's two logs.
type logStream struct {
	log        *tasklog.Writer
	checkpoint *streamCheckpoint

	replaying bool  // messages from before the checkpoint's time may come, and have been written
	skip      int64 // the bytes after the checkpoint that have been written, and are still to come again
}

func (a *attempt) checkpointPath() string {
	return filepath.Join(stateDir(a.config.DataDir), containerName(a.key, 0)+".mark")
}

// copyOutput copies a container's output to the task's logs, as it comes until ended is
// done, and then the rest. If the driver is closed first, the next agent goes on with it.
func (a *attempt) copyOutput(ended context.Context, c container.InspectResponse) {
	if a.process().Logs.GetDisabled() {
		return
	}
	o := a.openOutput(c)
	source := a.outputSource(o, c)
	if c.State.Running {
		source.follow(ended)
	}
	source.finish(a.ctx)

	for _, s := range o.streams {
		if a.ctx.Err() == nil {
			s.log.Close()
		} else {
			s.log.Suspend()
		}
	}
	o.checkpointFile.Close()
}

func (a *attempt) outputSource(o *output, c container.InspectResponse) outputSource {
	rotation := rotationOf(c.HostConfig.LogConfig)
	if canReadFiles(c, rotation) {
		return newFileSource(o, &logFiles{path: c.LogPath, rotation: rotation}, &a.fileWatcher)
	}
	return newAPISource(o, a, c.Config.Tty, rotation)
}

func (a *attempt) openOutput(c container.InspectResponse) *output {
	// Without the file, reads and writes of checkpoints fail, and copying goes on.
	file, err := os.OpenFile(a.checkpointPath(), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		a.config.Log.Warn("cannot mark how far a container's output is copied; a restart of the agent will repeat it",
			"task", a.key, "error", err)
	}
	o := &output{checkpointFile: file, outages: func() outages { return a.outages(c) }}
	saved := make([]byte, binary.Size(o.checkpoint))
	_, _ = io.ReadFull(file, saved) // what the file lacks is zero
	_, _ = binary.Decode(saved, binary.BigEndian, &o.checkpoint)
	o.lastRead = o.checkpoint.latest()

	process := a.process()
	maxFiles, maxFileSize := process.Logs.GetMaxFiles(), int64(process.Logs.GetMaxFileSize())<<20
	for i, kind := range []pb.LogCursor_Stream{pb.LogCursor_stdout, pb.LogCursor_stderr} {
		o.streams[i] = &logStream{
			log:        tasklog.NewWriter(process.LogDir, tasklog.Stream{Task: a.key.Task, Kind: kind}, maxFiles, maxFileSize),
			checkpoint: &o.checkpoint.Streams[i],
		}
	}
	o.markUnsynced()
	return o
}

// markUnsynced marks the gap in a log that ends before its checkpoint, as it may after a power cut.
func (o *output) markUnsynced() {
	for _, s := range o.streams {
		reached := s.checkpoint.Position
		if reached != (tasklog.Position{}) && s.log.Position().Before(reached) {
			s.log.Note(gapUnsynced)
			o.gapMarked = true
			s.checkpoint.Position = s.log.Position()
			o.save()
		}
	}
}

// save writes the checkpoint. The output matters more than that, so errors are ignored.
func (o *output) save() {
	encoded, _ := binary.Append(nil, binary.BigEndian, &o.checkpoint)
	_, _ = o.checkpointFile.WriteAt(encoded, 0)
}

// rewind prepares for messages from before the checkpoint's time, and for those that have been written since.
func (o *output) rewind() {
	for _, s := range o.streams {
		s.replaying = s.checkpoint.Time != 0
		s.skip = 0
		if s.replaying {
			s.skip = s.log.BytesSince(s.checkpoint.Position)
		}
	}
}

// markGap says that output is missing. Nobody knows of which stream, so stderr has the note too if it is in use.
func (o *output) markGap(reason string) {
	stdout, stderr := o.streams[0], o.streams[1]
	stdout.log.Note(reason)
	if stderr.checkpoint.Time != 0 {
		stderr.log.Note(reason)
	}
	stdout.skip = 0
	stderr.skip = 0
	o.gapMarked = true
}

// unwritten returns the part of a message that is not in the log yet.
func (s *logStream) unwritten(m message) []byte {
	if s.replaying && m.time < s.checkpoint.Time {
		return nil
	}
	if s.replaying && m.time > s.checkpoint.Time {
		s.replaying = false
		s.skip = 0
	}
	skipped := min(s.skip, int64(len(m.text)))
	s.skip -= skipped
	return m.text[skipped:]
}
