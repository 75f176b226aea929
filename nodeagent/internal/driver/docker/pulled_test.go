package docker

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/moby/moby/api/types/events"

	"muster/pb"
)

func TestANodesOwnPullIsNotTakenForAnothers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		images := &pulledImages{records: map[string]*pb.PulledImage{}, unsaved: map[string]struct{}{}}
		pullEvent := func() events.Message {
			time.Sleep(time.Microsecond)
			return events.Message{Action: events.ActionPull, Actor: events.Actor{ID: "app:1"}, TimeNano: time.Now().UnixNano()}
		}

		own := pullEvent()
		images.adopt("app:1", "id", nil, nil)
		images.disownFor(own)
		if images.isEmpty() {
			t.Fatal("the node has given up the image for its own pull")
		}
		images.disownFor(pullEvent())
		if !images.isEmpty() {
			t.Error("the node keeps an image that someone has pulled since")
		}
	})
}
