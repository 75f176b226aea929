package docker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/image"
	"github.com/moby/moby/client"

	"muster/pb"
)

// This file removes the images that the node has pulled, once nothing needs them.

// collectTimeout bounds one collection. The next goes on where it ended.
const collectTimeout = 5 * time.Minute

// dueFunc reports whether an image that has been unused for that long is to go.
type dueFunc func(unusedFor time.Duration) bool

// RemoveUnusedImages implements driver.ImageStore.
func (d *Driver) RemoveUnusedImages(ctx context.Context) ([]*pb.RemovedImage, error) {
	if d.images.isEmpty() {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, collectTimeout)
	defer cancel()
	if err := d.ping(ctx, pingTimeout); err != nil {
		return nil, fmt.Errorf("the Docker engine does not answer: %w", err)
	}

	straysErr := d.clearStrays(ctx) // The container of a task that has just ended would keep its image.
	removed, err := d.collectImages(ctx, func(time.Duration) bool { return true })
	return removed, errors.Join(straysErr, err, d.images.save())
}

// collectImages removes those of the node's unused images that are due, the longest unused first.
func (d *Driver) collectImages(ctx context.Context, due dueFunc) ([]*pb.RemovedImage, error) {
	if err := d.images.collecting.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer d.images.collecting.Release(1)

	c := &collection{Driver: d, ids: map[string]string{}}
	err := c.run(ctx, due)
	return c.removed, err
}

// collection is one pass over the node's images.
type collection struct {
	*Driver
	ids     map[string]string // the ids of the names that have been looked up; "" for an image that the engine lacks
	removed []*pb.RemovedImage
}

func (c *collection) run(ctx context.Context, due dueFunc) error {
	if err := c.disownWantedByOthers(ctx); err != nil {
		return err
	}
	unused, err := c.findUnused(ctx)
	if err != nil {
		return err
	}

	var errs []error
	for _, i := range unused {
		if !due(time.Since(i.lastUsed())) {
			break
		}
		errs = append(errs, c.removeUnlessHeld(ctx, i))
	}
	return errors.Join(errs...)
}

// markNeeded records that the named images are in use, and returns the set of their ids.
func (c *collection) markNeeded(ctx context.Context, names []string) (map[string]bool, error) {
	needed := map[string]bool{}
	for _, name := range names {
		id, known := c.ids[name]
		if !known {
			found, err := c.engine().ImageInspect(ctx, name)
			// A name that is not valid, such as one with a ${name} left in it, is of no image.
			if err != nil && !isGone(err) && !errdefs.IsInvalidArgument(err) {
				return nil, err
			}
			id = found.ID
			c.ids[name] = id
		}
		needed[id] = true
	}

	c.images.mu.Lock()
	defer c.images.mu.Unlock()
	for id := range needed {
		c.images.markUsed(id, time.Now())
	}
	return needed, nil
}

// unusedImage is one of the node's own images that nothing needed when it was looked at.
type unusedImage struct {
	image.Summary
	record *pb.PulledImage
}

func (i unusedImage) lastUsed() time.Time { return i.record.Used.AsTime() }

// hasForeignName reports whether an image has a reference that the node's pulls have not given it.
func hasForeignName(references []string, record *pb.PulledImage) bool {
	return slices.ContainsFunc(references, func(ref string) bool { return !slices.Contains(record.References, ref) })
}

// findUnused returns the node's images that nothing needs, the longest unused first. It drops the records of those that are gone.
func (c *collection) findUnused(ctx context.Context) ([]unusedImage, error) {
	records := c.images.snapshot() // An image that is recorded after this may be missing from the list.
	all, err := c.listImages(ctx)
	if err != nil {
		return nil, err
	}
	containers, err := c.engine().ContainerList(ctx, client.ContainerListOptions{All: true})
	if err != nil {
		return nil, err
	}
	needed, err := c.markNeeded(ctx, c.assignedImages())
	if err != nil {
		return nil, err
	}
	for _, container := range containers.Items {
		needed[container.ImageID] = true
	}
	for _, i := range all {
		needed[i.ParentID] = true // Someone has built on it.
	}

	c.images.mu.Lock()
	defer c.images.mu.Unlock()
	var unused []unusedImage
	for _, i := range all {
		record := records[i.ID]
		delete(records, i.ID)
		switch {
		case record == nil:
		case needed[i.ID]:
			c.images.markUsed(i.ID, time.Now())
		case !hasForeignName(referencesOf(i), record):
			unused = append(unused, unusedImage{Summary: i, record: record})
		}
	}
	for id, record := range records {
		if c.images.records[id] == record {
			c.images.set(id, nil)
		}
	}

	slices.SortFunc(unused, func(a, b unusedImage) int { return a.lastUsed().Compare(b.lastUsed()) })
	return unused, nil
}

// assignedImages returns the names of the images that are held, or that the node's allocs may yet ask for.
func (d *Driver) assignedImages() []string {
	names := d.heldImages()
	for _, task := range d.config.ImageTasks() {
		if spec := task.GetDocker(); spec != nil {
			names = append(names, spec.Image)
		}
	}
	return names
}

// removeUnlessHeld removes an image, unless a task has come to need it since it was found unused.
func (c *collection) removeUnlessHeld(ctx context.Context, i unusedImage) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if err := c.images.removing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer c.images.removing.Release(1)

	// A name that was absent may have been pulled since it was looked up.
	maps.DeleteFunc(c.ids, func(_, id string) bool { return id == "" })
	held, err := c.markNeeded(ctx, c.heldImages())
	if err != nil || held[i.ID] {
		return err
	}

	references := referencesOf(i.Summary)
	name := cmp.Or(append(references, i.ID)...)
	err = c.removeImage(ctx, i.ID, i.record)
	if errdefs.IsConflict(err) || isGone(err) {
		return nil // Someone else has just begun to use it, or has removed it.
	}
	if err != nil {
		return fmt.Errorf("cannot remove the image %s: %s", name, engineMessage(err))
	}

	c.config.Log.Info("removed an unused image", "image", name)
	c.removed = append(c.removed, &pb.RemovedImage{Name: name, Bytes: uint64(max(i.Size, 0))})
	c.images.mu.Lock()
	defer c.images.mu.Unlock()
	c.images.set(i.ID, nil)
	return nil
}

// removeImage removes an image by its id and without force, so that the engine refuses if a container
// uses it or an image is built on it. It takes only an image with one name that way, so the others go first.
func (d *Driver) removeImage(ctx context.Context, id string, record *pb.PulledImage) error {
	current, err := d.engine().ImageInspect(ctx, id)
	if err != nil {
		return err
	}
	references := referencesOf(image.Summary{RepoTags: current.RepoTags, RepoDigests: current.RepoDigests})
	if hasForeignName(references, record) {
		return errdefs.ErrConflict
	}
	for i, ref := range references {
		goesWithFirst := !slices.Contains(current.RepoTags, ref) && repositoryOf(ref) == repositoryOf(references[0])
		if i == 0 || goesWithFirst {
			continue
		}
		if _, err := d.engine().ImageRemove(ctx, ref, client.ImageRemoveOptions{}); err != nil && !isGone(err) {
			return err
		}
	}
	_, err = d.engine().ImageRemove(ctx, id, client.ImageRemoveOptions{})
	return err
}
