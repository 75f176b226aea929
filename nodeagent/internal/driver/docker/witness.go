package docker

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/moby/moby/api/types/events"
	"github.com/moby/moby/client"

	"muster/internal/base/loop"
	"muster/pb"
)

// What an engine keeps of an ended container does not say who ended it. Only its events do, and it forgets
// those when it stops. So the keeper, which outlives the agent, writes a container's events to a transcript.

// witnessTimeout is how long the transcript may take to get an end that the agent has seen.
const witnessTimeout = time.Second

func (a *attempt) transcriptPath() string {
	return filepath.Join(stateDir(a.config.DataDir), containerName(a.key, 0)+".events")
}

// eventFilters selects the events that bear on a container's end.
func (a *attempt) eventFilters() client.Filters {
	return client.Filters{}.Add("container", a.containerID()).
		Add("event", string(events.ActionKill), string(events.ActionOOM), string(events.ActionDie), string(events.ActionDestroy))
}

// witness has the keeper transcribe the container's events, and returns when it has the last of them or ctx ends.
// The keeper speaks no TLS, so such an engine's containers go without.
func (a *attempt) witness(ctx context.Context) {
	host, err := client.ParseHostURL(a.engine().DaemonHost())
	if err != nil || os.Getenv(client.EnvOverrideCertPath) != "" {
		return
	}
	filters, _ := json.Marshal(a.eventFilters())
	// With since, the engine begins with the events that it remembers. With HTTP/1.0, each comes on a plain line.
	query := url.Values{"since": {"1"}, "filters": {string(filters)}}
	req := &pb.TranscribeRequest{
		Network: host.Scheme,
		Address: host.Host,
		Request: fmt.Appendf(nil, "GET %s/events?%s HTTP/1.0\r\nHost: %s\r\n\r\n", host.Path, query.Encode(), client.DummyHost),
		Path:    a.transcriptPath(),
		Until:   []string{`"Action":"die"`, `"Action":"destroy"`},
	}
	for {
		response, _ := a.config.Keeper.Transcribe(ctx, req)
		if response.GetComplete() || !loop.Sleep(ctx, time.Second) {
			return
		}
	}
}

// startWitness runs witness until stop is called, and closes a.witnessed after it.
func (a *attempt) startWitness() (stop func()) {
	file, err := os.OpenFile(a.transcriptPath(), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		a.config.Log.Warn("cannot record a container's events; if it ends while the agent is down, it may count as lost",
			"task", a.key, "error", err)
		return func() {}
	}
	file.Close()

	ctx, cancel := context.WithCancel(a.ctx)
	done := make(chan struct{})
	a.witnessed = done
	go func() {
		defer close(done)
		a.witness(ctx)
	}()
	return func() {
		cancel()
		<-done
	}
}

// awaitWitness gives the transcript a moment to catch up.
func (a *attempt) awaitWitness() {
	if a.witnessed == nil {
		return
	}
	select {
	case <-a.witnessed:
	case <-time.After(witnessTimeout):
	}
}

// transcript returns the events that the keeper has written down.
func (a *attempt) transcript() []events.Message {
	text, _ := os.ReadFile(a.transcriptPath())
	var history []events.Message
	for line := range bytes.Lines(text) {
		var event events.Message
		// The headers of each response are there as well.
		if err := json.Unmarshal(line, &event); err == nil && event.Actor.ID == a.containerID() {
			history = addEvent(history, event)
		}
	}
	return history
}

// addRemembered adds the events that the engine still has, which are the last few hundred of all its containers.
func (a *attempt) addRemembered(ctx context.Context, history []events.Message) ([]events.Message, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	now := time.Now().Format(time.RFC3339Nano)
	result := a.engine().Events(ctx, client.EventsListOptions{Since: "1", Until: now, Filters: a.eventFilters()})
	for {
		select {
		case event := <-result.Messages:
			history = addEvent(history, event)
		case err := <-result.Err:
			if errors.Is(err, io.EOF) {
				return history, nil
			}
			return history, err
		}
	}
}

// addEvent adds an event unless it is there, since each request gets some again.
func addEvent(history []events.Message, event events.Message) []events.Message {
	same := func(other events.Message) bool {
		return other.TimeNano == event.TimeNano && other.Action == event.Action
	}
	if slices.ContainsFunc(history, same) {
		return history
	}
	return append(history, event)
}

func hasDied(history []events.Message) bool {
	return slices.ContainsFunc(history, func(event events.Message) bool { return event.Action == events.ActionDie })
}
