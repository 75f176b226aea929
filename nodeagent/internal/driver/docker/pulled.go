package docker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/distribution/reference"
	"github.com/moby/moby/api/types/events"
	"github.com/moby/moby/api/types/image"
	"github.com/moby/moby/client"
	"golang.org/x/sync/semaphore"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/base/recordfile"
	"muster/pb"
)

// This file keeps track of which images are the node's own, and so may be removed. An engine
// does not say who has pulled an image. In any doubt, an image is taken for someone else's.

// pulledImages holds the images that the engine did not have until this node pulled them.
type pulledImages struct {
	file *recordfile.File
	// collecting is held for a whole collection, and removing while one image is checked and removed.
	collecting, removing *semaphore.Weighted

	mu      sync.Mutex                 // guards the fields below
	records map[string]*pb.PulledImage // by the image's id; a record is replaced, and never changed
	pulling map[string]int             // counts the pulls that are under way, by reference
	holds   map[imageHold]struct{}
	// unsaved holds the ids whose records differ from the file's.
	unsaved map[string]struct{}
}

func openPulledImages(dataDir string) (*pulledImages, error) {
	file, err := recordfile.Open(filepath.Join(stateDir(dataDir), "images.db"), time.Second)
	if err != nil {
		return nil, err
	}
	records, err := recordfile.Load[pb.PulledImage](file, "")
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &pulledImages{
		file:       file,
		collecting: semaphore.NewWeighted(1),
		removing:   semaphore.NewWeighted(1),
		records:    records,
		pulling:    map[string]int{},
		holds:      map[imageHold]struct{}{},
		unsaved:    map[string]struct{}{},
	}, nil
}

func (p *pulledImages) close() {
	_ = p.save() // Only the times of last use, or what a full disk has refused before, can be lost.
	p.file.Close()
}

func (p *pulledImages) isEmpty() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.records) == 0
}

func (p *pulledImages) snapshot() map[string]*pb.PulledImage {
	p.mu.Lock()
	defer p.mu.Unlock()
	return maps.Clone(p.records)
}

// set replaces an image's record, or with nil drops it. The caller holds p.mu.
func (p *pulledImages) set(id string, record *pb.PulledImage) {
	if record == nil {
		delete(p.records, id)
	} else {
		p.records[id] = record
	}
	p.unsaved[id] = struct{}{}
}

// save puts on disk the records that have changed. What a full disk refuses is tried again by the next call.
func (p *pulledImages) save() error {
	written := map[string]*pb.PulledImage{}
	var writes []recordfile.Write
	p.mu.Lock()
	for id := range p.unsaved {
		written[id] = p.records[id]
		if record := p.records[id]; record != nil {
			writes = append(writes, recordfile.Put(id, record))
		} else {
			writes = append(writes, recordfile.Delete(id))
		}
	}
	p.mu.Unlock()

	if err := p.file.Write(writes...); err != nil {
		return err
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	for id, record := range written {
		if p.records[id] == record {
			delete(p.unsaved, id)
		} else {
			p.unsaved[id] = struct{}{} // This write may have overtaken that of a newer record.
		}
	}
	return nil
}

// referenceOf returns an image's name as the engine lists it: with a digest, or else with a tag.
func referenceOf(name string) string {
	named, err := reference.ParseDockerRef(name)
	if err != nil {
		return name
	}
	return reference.FamiliarString(named)
}

// repositoryOf returns a reference without its tag or digest.
func repositoryOf(ref string) string {
	named, err := reference.ParseNormalizedNamed(ref)
	if err != nil {
		return ref
	}
	return named.Name()
}

// referencesOf returns an image's tags, and then its digests.
func referencesOf(i image.Summary) []string {
	isPlaceholder := func(ref string) bool { return ref == "<none>:<none>" || ref == "<none>@<none>" }
	return slices.DeleteFunc(slices.Concat(i.RepoTags, i.RepoDigests), isPlaceholder)
}

func (d *Driver) listImages(ctx context.Context) ([]image.Summary, error) {
	list, err := d.engine().ImageList(ctx, client.ImageListOptions{All: true})
	return list.Items, err
}

// recordPull calls pull, and records the image as the node's own if it is new to the engine.
func (d *Driver) recordPull(ctx context.Context, name string, pull func() error) error {
	ref := referenceOf(name)
	defer d.images.beginPull(ref)()

	before, err := d.listImages(ctx)
	if err != nil {
		return err
	}
	if err := pull(); err != nil {
		return err
	}

	// The image is there now, even if the task that asked for it is no longer wanted.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), pingTimeout)
	defer cancel()
	after, err := d.engine().ImageInspect(ctx, name)
	if err == nil && d.images.adopt(ref, after.ID, after.RepoDigests, before) {
		err = d.images.save()
	}
	if err != nil {
		d.config.Log.Warn("cannot record that an image was pulled, so it may never be removed", "image", name, "error", err)
	}
	return nil
}

// beginPull notes that the node is pulling a reference, until end is called.
func (p *pulledImages) beginPull(ref string) (end func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pulling[ref]++

	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.pulling[ref]--
		if p.pulling[ref] == 0 {
			delete(p.pulling, ref)
		}
	}
}

// adopt records that a pull of ref has ended with the image of that id and those digests. before
// is what the engine had when the pull began. It reports whether the node has gained an image or a reference.
func (p *pulledImages) adopt(ref, id string, digests []string, before []image.Summary) bool {
	p.mu.Lock()
	defer p.mu.Unlock()

	old := p.records[id]
	wasThere := slices.ContainsFunc(before, func(i image.Summary) bool { return i.ID == id })
	if wasThere && old == nil {
		return false
	}

	// A tag that someone else has made stays theirs when a pull moves it to a newer image.
	isForeign := func(ref string) bool {
		return slices.ContainsFunc(before, func(i image.Summary) bool {
			return slices.Contains(referencesOf(i), ref) && !slices.Contains(p.records[i.ID].GetReferences(), ref)
		})
	}
	references := slices.Clone(old.GetReferences())
	for _, candidate := range append([]string{ref}, digests...) {
		isNew := !slices.Contains(references, candidate)
		if isNew && repositoryOf(candidate) == repositoryOf(ref) && !isForeign(candidate) {
			references = append(references, candidate)
		}
	}

	// An older image that had the reference has lost it.
	for otherID, other := range p.records {
		if otherID != id && slices.Contains(other.References, ref) {
			other = proto.CloneOf(other)
			other.References = slices.DeleteFunc(other.References, func(r string) bool { return r == ref })
			p.set(otherID, other)
		}
	}

	now := timestamppb.Now() // If this were rounded down, the event of this very pull could be later.
	p.set(id, &pb.PulledImage{References: references, Pulled: now, Used: now})
	return old == nil || len(references) > len(old.References)
}

// markUsed records that an image is needed now, if it is the node's own. To spare the disk,
// it does so only once the time on record is usePrecision old. The caller holds p.mu.
func (p *pulledImages) markUsed(id string, now time.Time) {
	record := p.records[id]
	if record == nil || now.Sub(record.Used.AsTime()).Abs() < usePrecision {
		return
	}
	record = proto.CloneOf(record)
	record.Used = pb.Time(now)
	p.set(id, record)
}

// disownWantedByOthers gives up the images that someone else has pulled, loaded or tagged since
// the node pulled them. Such a call may leave the image as it was, so only the engine's recent events tell of it.
func (d *Driver) disownWantedByOthers(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	now := time.Now()
	stream := d.engine().Events(ctx, client.EventsListOptions{
		Since:   "1",
		Until:   fmt.Sprintf("%d.%09d", now.Unix(), now.Nanosecond()),
		Filters: client.Filters{}.Add("type", "image").Add("event", "pull", "load", "import", "tag"),
	})
	for {
		select {
		case event := <-stream.Messages:
			d.images.disownFor(event)
		case err := <-stream.Err:
			if errors.Is(err, io.EOF) {
				return nil
			}
			return err
		}
	}
}

// disownFor drops the record of the image that an event is about, unless the event is of a pull by the node.
func (p *pulledImages) disownFor(event events.Message) {
	// A pull's event names a reference, and the others an id.
	subject := event.Actor.ID
	if event.Action == events.ActionPull {
		subject = referenceOf(subject)
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	if p.pulling[subject] > 0 {
		return
	}

	for id, record := range p.records {
		matches := id == subject || slices.Contains(record.References, subject)
		if matches && time.Unix(0, event.TimeNano).After(record.Pulled.AsTime()) {
			p.set(id, nil)
		}
	}
}
