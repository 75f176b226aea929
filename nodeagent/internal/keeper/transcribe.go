package keeper

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"time"

	"muster/pb"
)

// maxTranscriptSize is where a transcript stops growing.
const maxTranscriptSize = 1 << 20

const hangupPrefix = "hangup "

// transcription copies what a service says to a file.
type transcription struct {
	done     chan struct{}
	complete bool  // is set before done is closed
	err      error // likewise
}

// Transcribe waits for the transcription to a file, which it starts unless one is under way.
func (k *keeper) Transcribe(ctx context.Context, req *pb.TranscribeRequest) (*pb.TranscribeResponse, error) {
	t, err := k.transcribeOnce(req)
	if err != nil {
		return nil, err
	}
	select {
	case <-t.done:
		return &pb.TranscribeResponse{Complete: t.complete}, t.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// transcribeOnce counts a transcription as a running attempt, so that the keeper stays for it.
func (k *keeper) transcribeOnce(req *pb.TranscribeRequest) (*transcription, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.closing {
		return nil, errClosing
	}
	if t := k.transcriptions[req.Path]; t != nil {
		return t, nil
	}

	t := &transcription{done: make(chan struct{})}
	k.transcriptions[req.Path] = t
	k.running++
	go func() {
		defer k.attemptEnded()
		file, err := os.OpenFile(req.Path, os.O_WRONLY|os.O_APPEND, 0)
		if err == nil {
			defer file.Close()
			t.complete, err = transcribe(req, file)
		}
		t.err = err

		k.mu.Lock()
		delete(k.transcriptions, req.Path)
		agentAway := k.attached == 0
		k.mu.Unlock()
		close(t.done)
		if t.complete && agentAway { // An agent would put what it concludes on disk at once.
			_ = file.Sync()
		}
	}()
	return t, nil
}

// transcribe reports whether it has met a last line.
func transcribe(req *pb.TranscribeRequest, file *os.File) (complete bool, err error) {
	info, err := file.Stat()
	if err != nil {
		return false, err
	}
	conn, err := net.Dial(req.Network, req.Address)
	if err != nil {
		return false, err
	}
	defer conn.Close()
	if _, err := conn.Write(req.Request); err != nil {
		return false, err
	}

	lines := bufio.NewScanner(conn)
	lines.Buffer(make([]byte, 512), maxTranscriptSize)
	for size := int(info.Size()); lines.Scan(); size += len(lines.Bytes()) + 1 {
		if size > maxTranscriptSize {
			return false, errors.New("the transcript is too long")
		}
		line := lines.Bytes()
		if _, err := file.WriteString(string(line) + "\n"); err != nil {
			return false, err
		}
		if slices.ContainsFunc(req.Until, func(text string) bool { return bytes.Contains(line, []byte(text)) }) {
			return true, nil
		}
	}
	_, err = fmt.Fprint(file, hangupPrefix, time.Now().UnixNano(), "\n")
	return false, errors.Join(lines.Err(), err)
}

// ParseHangup reads the line with which a transcript says when the service closed the connection before a last line.
func ParseHangup(line []byte) (at time.Time, ok bool) {
	number, isHangup := bytes.CutPrefix(bytes.TrimSpace(line), []byte(hangupPrefix))
	nanoseconds, err := strconv.ParseInt(string(number), 10, 64)
	return time.Unix(0, nanoseconds), isHangup && err == nil
}
