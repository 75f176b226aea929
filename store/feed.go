package store

// Feed tells one goroutine what has changed since it last looked. Changes pile
// up as marks, at most one for each job, slot and node, so a slow reader holds
// nothing up.
type Feed struct {
	mirror *Mirror
	wake   chan struct{}
	// pending is added to under the mirror's write lock, and taken by the feed's one reader under its read lock.
	pending *Delta
	// jobsOnly says that the feed names jobs and nodes, and nothing within them.
	jobsOnly bool
}

// Feed returns a feed whose first delta names every job and node.
func (m *Mirror) Feed() *Feed { return m.newFeed((*State).FullDelta) }

// JobFeed is Feed for a reader that needs only the names of the jobs and nodes that change. It costs far less in a large job.
func (m *Mirror) JobFeed() *Feed {
	f := m.Feed()
	m.mu.Lock()
	defer m.mu.Unlock()
	f.jobsOnly = true
	return f
}

// FeedFromNow returns a feed that names only what changes from now on.
func (m *Mirror) FeedFromNow() *Feed {
	return m.newFeed(func(*State) *Delta { return NewDelta() })
}

func (m *Mirror) newFeed(firstDelta func(*State) *Delta) *Feed {
	m.mu.Lock()
	defer m.mu.Unlock()
	f := &Feed{mirror: m, wake: make(chan struct{}, 1), pending: firstDelta(m.state)}
	f.wake <- struct{}{}
	m.feeds.Add(f)
	return f
}

func (f *Feed) add(delta *Delta) {
	if f.jobsOnly {
		f.pending.mergeNames(delta)
	} else {
		f.pending.merge(delta)
	}
	select {
	case f.wake <- struct{}{}:
	default:
	}
}

// Wake receives when there may be something to take.
func (f *Feed) Wake() <-chan struct{} { return f.wake }

// Take calls read, inside a view, with the state and all that has changed up to it.
func (f *Feed) Take(read func(*State, *Delta)) {
	f.mirror.View(func(s *State) {
		delta := f.pending
		f.pending = NewDelta()
		read(s, delta)
	})
}

// Close ends the feed.
func (f *Feed) Close() {
	f.mirror.mu.Lock()
	defer f.mirror.mu.Unlock()
	delete(f.mirror.feeds, f)
}
